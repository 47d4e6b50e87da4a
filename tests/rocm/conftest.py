import os

# `make test-rocm` sets this to the root of the simulated machine. Nothing here can run without one.
collect_ignore_glob = [] if "ROCM_ROOT" in os.environ else ["*"]
