"""Compares one slice of a result with its reference, and tells a wrong value from a rounding error."""

import contextlib
import functools
import math
import re
from typing import Any, Callable, Iterator, NamedTuple, Optional, Tuple

import torch

from .excerpts import Excerpt
from .formula import labels_of
from .interpolation import coordinate_error, may_take_other_pixels
from .schema import ORDERS, OpSchema, any_of
from .tensors import DTYPE_NAMES, FLOATS, extremes, is_finite, passes_on, tensors_in, with_tensors
from .tolerance import allowed_error, products_dtype, tolerance_of

# Two correct kernels may disagree on these ops: in a sign, an order, a pivot, a cut-off or an invalid input.
_AMBIGUOUS = any_of(r""".*(eig|eigvals|qr|geqrf|lstsq|pinv|pinverse|matrix_rank|cond) _?cdist.* _euclidean_dist
    (linalg_|_)?(lu|ldl)(_factor.*|_with.*)? .*unique.* mode _?hist.* _fft_c2r fft_(ir|i?h)fft.* istft .*unpool.*
    logspace .*_window soft_margin_loss.* (adaptive_max|multilabel|.*grid_sampler).*backward""")
_WRITES_BY_INDEX = any_of("_?(unsafe_)?index_put(_impl)? index_copy scatter put")
# These may accumulate in the result's own dtype, as atomics do. So do a GPU's scans, and a CPU's norm gradients.
_ADDS_IN_ITS_DTYPE = any_of(r""".*index_(add|reduce|put).* scatter.* put prod col2im .*embedding_(bag|.*backward).*
    .*(pad.d|pool|upsample|unfold).*_backward .*segment_reduce.* bincount trace addbmm""")
# These keep intermediate values in the inputs' dtype. A loss's gradient has no such intermediates.
_HAS_STAGES = any_of(r""".*(loss|entropy)(?!.*backward).*
    .*(dist|transformer|multi_head|linear|rnn|lstm|gru|addbmm|addr|matrix_exp).*""")
# Fused kernels whose unfused form stays finite, so a NaN from one is neither a rounding error nor the true result.
_FUSES_ATTENTION = any_of(".*(attention|transformer).*")
_NEVER_CANCELS = any_of("(_foreach_)?(mul|div)")


class Judgement(NamedTuple):
    """What a comparison found."""

    kind: str  # see expectation._KINDS. "undefined" is a NaN or an infinity that the reference makes too
    message: str = ""
    fits: Tuple[str, ...] = ()  # the dtypes in which an overflowing value would fit


def _wide(dtype: Any) -> Any:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def _row_mean(values: Any) -> Any:
    return values.nan_to_num(0, 0, 0).mean(-1, keepdim=values.dim() > 0)


def spelled_value(element: Any) -> str:
    """Return a float to six digits, and an integer with all of its own."""
    value = element.item()
    return str(int(value)) if isinstance(value, int) else f"{value:.6g}"


class ExcerptComparison:
    """One slice of an op's result, and its inputs, copied to the CPU. `judge` compares it with the reference."""

    def __init__(self, op: OpSchema, excerpt: Excerpt, got: Any, on_cpu: bool) -> None:
        self.op, self.excerpt, self.on_cpu = op, excerpt, on_cpu
        self.a = {name: with_tensors(value, lambda t: t.detach().cpu()) for name, value in excerpt.inputs.items()}
        self.inputs = op.inputs(self.a)
        self.floats = [t for t in tensors_in(self.inputs) if t.dtype in FLOATS and t.numel()]
        self.finite_inputs = all(map(is_finite, self.inputs))
        self.by_value = ORDERS(op.name) and (op.name.startswith("arg") or excerpt.place == 1)
        self.got = self.chosen(got.cpu())
        floats = [t.dtype for t in (self.got, *self.floats) if t.dtype in FLOATS]
        self.narrowest = max([torch.float32, *floats], key=lambda dtype: torch.finfo(dtype).eps)
        uses_cudnn = bool(re.search("conv|rnn|lstm|gru", op.name))
        products = (
            products_dtype(self.narrowest, on_cpu, uses_cudnn) if excerpt.formula.products else self.narrowest
        )
        self.tolerance = tolerance_of(self.narrowest, products)
        implicit = torch._C._dispatch_has_kernel_for_dispatch_key(op.func.name(), "CompositeImplicitAutograd")
        staged = excerpt.formula.result == "-" and (implicit or _HAS_STAGES(op.name))
        # The precision of the op's intermediate values.
        self.inner = torch.finfo(self.narrowest if staged else torch.float32)

    def chosen(self, result: Any) -> Any:
        """Return the result with indices replaced by the values that they select: any index of a tie will do."""
        if not self.by_value:
            return result
        x, dim = self.a["self"], self.a.get("dim")
        x, dim = (x.flatten(), 0) if dim is None or not x.dim() else (x, dim % x.dim())
        return x.gather(dim, result.reshape(*x.shape[:dim], -1, *x.shape[dim + 1 :]).clamp(0, x.size(dim) - 1))

    def reference(self, change: Callable[[Any], Any] = lambda t: t, wide: Callable[[Any], Any] = _wide) -> Any:
        """Compute on the CPU the expected values for this slice of the result.

        `wide` maps each dtype to the one to compute in, and `change` is applied to each float input.
        """

        def copied(name: str, tensor: Any) -> Any:
            copy = tensor.to(wide(tensor.dtype), copy=True, memory_format=torch.contiguous_format)
            return change(copy) if copy.dtype in FLOATS and name not in self.op.unread(self.a) else copy

        a = {
            name: wide(value)
            if isinstance(value, torch.dtype)
            else with_tensors(value, functools.partial(copied, name))
            for name, value in self.a.items()
        }
        on_the_cpu = {"device": torch.device("cpu"), "pin_memory": False, "half_to_float": False}
        want = self.excerpt.formula.compute({**a, **{name: on_the_cpu[name] for name in on_the_cpu if name in a}})
        want = self.chosen(want)
        if want.shape != self.got.shape:
            raise ValueError("the reference has another shape")
        return want.to(_wide(self.got.dtype), copy=True)  # the copy resolves a lazy conjugate

    def judge(self) -> Judgement:
        """Judge this slice of the result: right, wrong, an overflow, undefined, or impossible to check."""
        if self.excerpt.formula.products and not self.excerpt.formula.axes and not all(map(is_finite, self.floats)):
            return Judgement("unchecked", "LAPACK can crash on inputs that are not finite")
        want, got = self.reference(), self.got.to(_wide(self.got.dtype))
        if got.dtype not in FLOATS:
            return Judgement("right") if torch.equal(got, want) else self.disagreement(want, got != want, 0)
        limits, size = torch.finfo(self.got.dtype), want.abs().nan_to_num_(0, 0, 0)
        masks = (size > 0.99 * limits.max) & (size <= limits.max)
        plain = size.masked_fill(masks | (size > limits.max), 0)
        allowed = self.allowed(want, size, plain.square().mean().sqrt())
        agrees = (got - want).abs() <= allowed
        if agrees.all() and is_finite(got):
            return Judgement("right")
        known, finite = want.isfinite(), got.isfinite()
        off, lost = known & finite & ~agrees & (size <= limits.max), known & ~finite
        peak = size.masked_fill(masks & finite, 0).max().item()
        overflow = self.overflow(peak) if lost.any() else None
        if not overflow and (off | lost).any():
            return self.disagreement(want, off | lost, allowed)
        if overflow and not passes_on(self.inputs, self.got):
            return overflow
        if _FUSES_ATTENTION(self.op.name) and (~known & ~finite).any():
            return Judgement("unchecked", "the reference does not tell what belongs there")
        if self.finite_inputs and (~known & ~finite).any():
            what = "a NaN" if got.isnan().any() else "an infinity"
            return Judgement("undefined", f"it made {what} from finite inputs, as the reference does")
        return Judgement("right" if (known | (got == want)).any() else "unchecked")

    def allowed(self, want: Any, size: Any, typical: Any) -> Any:
        """Return how far off each value may be."""
        if not self.excerpt.formula.step_from:
            return allowed_error(size, typical, self.tolerance, self.got.dtype)
        (before,) = self.a[self.excerpt.formula.step_from]
        step = (want - before).abs().nan_to_num_(0, 0, 0)
        # A step has factors such as 1 - 0.99999, of which fp32 keeps few digits.
        tolerance = tolerance_of(self.narrowest, torch.float16)
        rounding = 2 * torch.finfo(self.got.dtype).eps * size
        return allowed_error(step, step.square().mean().sqrt(), tolerance, self.got.dtype) + rounding

    def largest(self) -> float:
        """Return the largest magnitude among the input values, ignoring mask values."""
        sizes = [t.abs().double().masked_fill(t.real <= 0.99 * torch.finfo(t.dtype).min, 0) for t in self.floats]
        numbers = [
            abs(n) for n in self.inputs if isinstance(n, (int, float)) and self.excerpt.formula.result == "*"
        ]
        return float(max([0, *numbers, *(size.nan_to_num(0, 0, 0).max().item() for size in sizes)]))

    def overflow(self, peak: float) -> Optional[Judgement]:
        """Return the overflow that explains a NaN or an infinity, if any. `peak` is the largest true value."""
        dtypes = [self.got.dtype, *(t.dtype for t in self.floats if t.dim())]
        limits, largest = min(map(torch.finfo, dtypes), key=lambda limits: limits.max), self.largest()
        squares = largest * largest * max((t.size(-1) for t in self.floats if t.dim()), default=1)
        if peak > limits.max / 4:  # a partial sum may be larger than the whole
            what = "its result reaches"
        elif largest > limits.max:
            what, peak = "an input is", largest
        elif squares > self.inner.max:
            what, peak, limits = "products of its inputs may reach", squares, self.inner
        else:
            return None
        roomy = [name for dtype, name in DTYPE_NAMES.items() if torch.finfo(dtype).max > max(peak, 2 * limits.max)]
        name = DTYPE_NAMES[getattr(torch, limits.dtype)]
        return Judgement("overflow", f"{what} {peak:.3g}, and {name} ends at {limits.max:.5g}", tuple(roomy[:2]))

    def disagreement(self, want: Any, bad: Any, allowed: Any) -> Judgement:
        """Judge the values marked `bad`: wrong, unless a correct kernel could have given them."""
        if self.is_ambiguous():
            return Judgement("unchecked", "right kernels may disagree on these inputs")
        if _FUSES_ATTENTION(self.op.name) and (bad & ~self.got.isfinite()).any():
            bad = bad & ~self.got.isfinite()
        # For an optimizer, perturbing the inputs would move more than its step.
        elif not self.excerpt.formula.step_from:
            bad = bad & ~self.within_rounding(want, allowed)
        if not bad.any():
            return Judgement("unchecked", "rounding alone could move the result that far")
        at, element = bad.nonzero()[0].tolist(), 0
        for size, window, n in zip(self.excerpt.shape, self.excerpt.window, at if not self.by_value else []):
            element = element * size + window.start + n
        gave, right = (spelled_value(values[tuple(at)]) for values in (self.got, want))
        example = f"it chose {gave}" if self.by_value else f"element {element} is {gave}"
        message = f"{example}, not {right}; {int(bad.sum())} of {bad.numel()} compared values differ"
        subject = self.excerpt.formula.subject
        return Judgement("wrong", f"in {subject}, {message}" if subject else message)

    def is_ambiguous(self) -> bool:
        """Return whether two correct kernels may give different results for these inputs."""
        name, a, largest = self.op.name, self.a, self.largest()
        takes_masks = re.search("softmax|attention|^add$", name) or ORDERS(name)
        if not self.finite_inputs and not (takes_masks and all(extremes(v)[1] < math.inf for v in self.inputs)):
            return True
        if self.floats and (largest * largest > self.inner.max or 0 < largest * largest < self.inner.tiny):
            return True
        if self.inner.bits == 16 and not is_finite(self.got):  # a stage may have overflowed
            return True
        if _WRITES_BY_INDEX(name) and not (a.get("accumulate") or a.get("reduce") or "value" in a):
            indices = [t for t in tensors_in([a.get("index"), a.get("indices")]) if t.dtype is not torch.bool]
            return any(t.unique().numel() < t.numel() or t.min() < 0 for t in indices)
        if re.fullmatch("max_pool.d_with_indices_backward", name):
            window = (a[key] for key in ("self", "kernel_size", "stride", "padding", "dilation", "ceil_mode"))
            return not torch.equal(getattr(torch.ops.aten, name[:-9])(*window)[1], a["indices"])
        if "upsample" in name:  # which pixel is taken depends on the rounding of the scale
            if not self.floats or any(isinstance(scale, float) and scale % 1 for scale in self.inputs):
                return True
            return "nearest" in name and may_take_other_pixels(name, self.floats[0], self.got)
        from_floats = self.floats or any(isinstance(value, float) for value in self.inputs)
        # With one value per mean, the result is all rounding error.
        means = tensors_in([a.get("mean"), a.get("save_mean")])
        return bool(
            _AMBIGUOUS(name)
            # The cast may be out of range.
            or (from_floats and self.got.dtype not in FLOATS and self.got.dtype is not torch.bool)
            or (name == "topk" and not a["sorted"])
            or ("rms_norm" in name and a.get("eps", 0) is None and self.narrowest is not torch.float32)
            or (name.endswith("batch_norm_backward") and not a.get("train", True))  # it is given two variances
            or ("sampler" in name and (a.get("interpolation_mode") == 1 or self.narrowest is not torch.float32))
            or any(mean.numel() == a["input"].numel() for mean in means if "_norm_backward" in name)
        )

    def within_rounding(self, want: Any, allowed: Any) -> Any:
        """Return a mask of the values whose error could come from slightly different inputs, or a long sum."""
        got, others = self.got.to(want.dtype), list(map(self.reference, self.nudges()))
        if not self.on_cpu or got.dtype not in FLOATS:  # an error that the CPU makes too is not the GPU's fault
            with contextlib.suppress(RuntimeError):
                others.append(self.reference(wide=lambda dtype: dtype))
        if got.dtype not in FLOATS:
            return functools.reduce(torch.logical_or, (other == got for other in others), got == want)
        moves = ((other - want).abs().nan_to_num(math.inf, math.inf) for other in others)
        spread = functools.reduce(torch.maximum, moves, torch.zeros_like(allowed))
        room = allowed * (1 + self.drift() / self.tolerance) + 4 * (spread + _row_mean(spread)) + self.floor()
        return ((got - want).abs() <= room) | (4 * spread * self.tolerance > allowed)

    def floor(self) -> float:
        """Return the absolute error allowed for any value, however small, due to the op's intermediate values."""
        cancellation = 0 if _NEVER_CANCELS(self.op.name) else 4 * self.inner.eps * self.largest()
        coordinates = coordinate_error(self.op.name, self.floats[0], self.got) if self.floats else 0
        return float(cancellation + coordinates + torch.finfo(self.narrowest).tiny)

    def drift(self) -> Any:
        """Return the relative error that rounding could add up to in each value, given the terms in its sum."""
        name, excerpt = self.op.name, self.excerpt
        labelled = zip(labels_of(excerpt.formula.result, self.got.dim()), self.got.shape)
        apart = math.prod(size for label, size in labelled if not label.isupper())
        most_terms = max((t.numel() for t in self.floats), default=1) / apart
        on_this_device = "_norm_backward" in name and excerpt.place if self.on_cpu else "cum" in name
        if not (_ADDS_IN_ITS_DTYPE(name) or on_this_device):
            return most_terms * 2**-26
        # In half precision a few hundred terms would excuse any result, so count them exactly where possible.
        is_plain_sum = not re.search("prod|multiply|norm|logcum", f"{name} {self.a.get('reduce')}")
        return (self.terms() if is_plain_sum else most_terms) * torch.finfo(self.narrowest).eps

    def terms(self) -> Any:
        """Return how many terms each value of a weighted sum has, by giving the op ones and then random signs.

        Ones give the sum of the weights. Signs give, on average, the root of the sum of their squares.
        """
        random = torch.Generator().manual_seed(0)
        weights = self.reference(torch.ones_like).abs()
        signed = self.reference(lambda t: torch.randn(t.shape, generator=random, device="cpu").sign().to(t.dtype))
        one_weight = signed.abs().square().sum() / weights.sum()
        return (weights / one_weight).nan_to_num(1)

    def nudges(self) -> Iterator[Callable[[Any], Any]]:
        """Yield functions that perturb the inputs by a rounding or two: at random, then one input at a time."""
        step, tiny = self.tolerance / 8, torch.finfo(self.narrowest).tiny

        def shaken(random: Any, step: float, t: Any) -> Any:
            noise = torch.randn(t.shape, generator=random, dtype=t.dtype, device="cpu")
            return (t * (1 + step * noise)).masked_fill(t.abs() < tiny, 0)  # some GPUs flush subnormals

        def scaled(turns: Iterator[bool], step: float, t: Any) -> Any:
            return t * (1 + step) if next(turns, False) else t

        for signed in (step, -step) if self.floats else ():
            yield from (functools.partial(shaken, torch.Generator().manual_seed(seed), signed) for seed in (0, 1))
            for turn in range(min(3, len(self.floats))):
                yield functools.partial(scaled, iter([*[False] * turn, True]), signed)
