"""One file or folder for each op. Each defines `OP`, a `spec.Op`, and `catalogue` finds it there.

To add an op, start from a copy of `softmax.py`. It becomes a command and a kind of case in shape lists.
With `recognisers`, a trace replays recorded calls as this op. With a `family`, it gets workarounds.
If no function in `ops/under_test/` gives the axes along which its calls may be cut, add a file there too.
"""
