"""The sizes to try, from small to large, before bisecting. The cheaper a pass is, the closer together they lie."""

from hangbisect.search.prober import Prober
from hangbisect.search.split import stride

# Up to this size, the round sizes lie closer together than the steps of a search would.
_SMALL = 256
_DENSE_FROM = 64
# With passes that share a process, no range of three failing sizes below 1024 is missed.
_FINE = range(3, 1024, 3)
# If passes are slow and a failure costs fewer of them than this, closely spaced sizes are not worth trying.
_CHEAP_FAILURE = 50


def looks_finely(prober: Prober) -> bool:
    return prober.thorough and (prober.passes_are_quick or prober.failure_price >= _CHEAP_FAILURE)


def ladder(prober: Prober, top: int, *, for_one_dim: bool) -> list[int]:
    """Return ascending sizes below `top`: powers of two, and sizes just past them, where real limits lie unaligned.

    If passes are slow, return only every other one of the latter.
    """
    powers = [2**bits for bits in range(5 if for_one_dim else 6, top.bit_length())]
    sizes = {2, 9} if for_one_dim else {9}
    if looks_finely(prober):
        sizes.update(powers, (power + 1 for power in powers))
    else:
        sizes.update(power + 1 for power in powers[::-2])
    first_stride = stride(top, prober.failure_price)
    if (prober.after_a_wedge and first_stride > 1) or prober.passes_are_shared:
        # These sizes also serve as the first round of the search, which saves a failure.
        step = max(first_stride, _DENSE_FROM)
        sizes.update(range(step + 1, top, step))
    if prober.passes_are_shared and for_one_dim:
        sizes.update(_FINE)
    return sorted(size for size in sizes if size < top)


def landmarks(prober: Prober, top: int, highest_pass: int) -> list[int]:
    """Return round sizes to try. Kernels switch at them, so narrow failing ranges and aligned faults show there.

    There are four per doubling, and eight in the range of most tiles and batches. With slow passes there is one.
    """
    sparse = not looks_finely(prober)
    # If the search will try every size above the highest pass anyway, no round sizes are needed there.
    scan_is_fine = stride(max(top - highest_pass, 1), prober.failure_price) == 1
    sizes, size = set(_FINE if prober.passes_are_shared else ()), 1
    while size < max(highest_pass, _SMALL):
        sizes.add(size)
        per_octave = 1 if sparse else 8 if _DENSE_FROM <= size < _SMALL else 4
        size += max(1, 2 ** (size.bit_length() - 1) // per_octave)
    return sorted(size for size in sizes if size < (highest_pass if scan_is_fine else top))
