"""Checks whether a call that had failed succeeded in a later run: the same op, at the same line and size."""

import math

from hangbisect.diagnosis.recording import Completed, Recording
from hangbisect.model.call import Call, tensors_in


def text_to_watch(call: Call) -> str:
    """Return what the tracer has to watch for to report this call: its compiled function, own line or op."""
    if call.region:
        return call.region.function
    return (call.forward_lines or call.lines or (call.op,))[-1]


def is_same_call(call: Call, other: Call) -> bool:
    """Return whether two runs failed in the same call.

    In compiled code the same graph counts, whatever its kernels.
    """
    if call.region and other.region:
        return call.region == other.region
    return (call.op, call.args, text_to_watch(call)) == (other.op, other.args, text_to_watch(other))


def size_made_again(call: Call, recording: Recording, *, as_other_ops: bool) -> float:
    """Return the size of the largest matching call that succeeded, as a fraction of this one's.

    A warm-up gives near 0. `as_other_ops` allows for a remedy under which the line calls other kernels, such as
    another backend.
    """
    watched = text_to_watch(call)
    ended = (event.call for event in recording.events(Completed))
    if region := call.region:  # a remedy changes its kernels, and the lines that they come from
        regions = (seen.region for seen in ended if seen.region)
        sizes = [r.size for r in regions if (r.function, r.backward) == (region.function, region.backward)]
        return max(((size or 1) / (region.size or 1) for size in sizes), default=0)
    from_the_line = [seen for seen in ended if watched in (seen.op, *seen.lines, *seen.forward_lines)]
    same_op = [seen for seen in from_the_line if seen.op == call.op]
    # Attention is cut before its backend is chosen, so only the slices of its inputs show the whole size.
    if "attention" in call.op or (as_other_ops and not same_op):
        largest = max(_sizes(call), default=1)
        return max((max(_sizes(seen), default=1) / largest for seen in from_the_line), default=0)
    shares = ([new / old for new, old in zip(_sizes(seen), _sizes(call), strict=False)] for seen in same_op)
    return max((min(of_each_tensor, default=1) for of_each_tensor in shares), default=0)


def _sizes(call: Call) -> list[int]:
    """Return how many values each of the call's tensors stores, not counting broadcast axes.

    One backend expands a mask that another takes as it is.
    """
    return [_stored_size(tensor["shape"], tensor.get("stride")) for tensor in tensors_in(call.args)]


def _stored_size(shape: list[int], strides: list[int] | None) -> int:
    return math.prod(size for axis, size in enumerate(shape) if not strides or strides[axis]) or 1
