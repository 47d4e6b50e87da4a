#!/bin/sh
# For `git bisect run`, after whatever builds the commit:
#
#     git bisect run examples/git_bisect.sh linear 2049x1 --dtype fp16 --no-shrink --python .venv
#
# git takes any exit code from 1 to 127, but 125, for "bad". Bad usage (2) and a wedged GPU (3) say nothing
# about the commit, so they become 255, which stops the bisection.
hangbisect "$@"
status=$?
case $status in
    0 | 1 | 125) exit $status ;;
    *) exit 255 ;;
esac
