#!/bin/sh
# Run one case or list on every venv in a folder, in version order, and shrink on the first that fails.
#
#     examples/sweep_venvs.sh ~/venvs linear 3840x2560 --dtype fp16
#
# A ROCm wheel of torch carries its own ROCm, so one venv for each (rocm6.2, rocm6.4, rocm7.0) is enough.
# They need torch and nothing else.
set -eu
folder=$1
shift
set -- -- "$@"
while IFS= read -r python; do
    set -- --python "$python" "$@"
done <<END
$(printf '%s\n' "$folder"/*/bin/python | sort --version-sort --reverse)
END
exec hangbisect versions "$@"
