#!/bin/sh
# A REAL hang on a CPU (pytorch issue 91547): a convolution's backward pass waits at a barrier for more
# threads than OMP_THREAD_LIMIT allows. It takes an x86 CPU with two cores or more.
# Without AVX-512, oneDNN picks another kernel, which hangs only on fewer channels.
if grep -q avx512f /proc/cpuinfo; then channels=64; else channels=8; fi
exec hangbisect conv "8x${channels}x56x56" --dtype fp32 --backward --device cpu --timeout 5 \
    --env OMP_THREAD_LIMIT=1 --env OMP_NUM_THREADS=2 "$@"
