#!/bin/sh
# A REAL hang on a CPU (pytorch issue 91547): a convolution's backward pass waits at a barrier for more
# threads than OMP_THREAD_LIMIT allows. It takes an x86 CPU with two cores or more.
exec hangbisect conv 8x64x56x56 --dtype fp32 --backward --device cpu --timeout 5 \
    --env OMP_THREAD_LIMIT=1 --env OMP_NUM_THREADS=2 "$@"
