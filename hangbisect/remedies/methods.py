"""Builds each kind of workaround as a patch for one case: its hooks in workaround.py, and its description."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hangbisect.model.case import Case, Change, Harm, Hook, Patch, merged
from hangbisect.ops.families import ALIGNMENT, ATTENTION, Family, Sizes
from hangbisect.ops.spec import DTYPES

WIDER = {"fp16": "fp32", "bf16": "fp32", "fp32": "fp64"}
SIMPLER_OPS = "simpler ops"  # the name of that patch

_FUSED_BACKENDS = {"flash": "flash", "efficient": "mem_efficient", "cudnn": "cudnn"}  # our names, mapped to torch's


@dataclass(frozen=True)
class Methods:
    """Builds the workarounds for one failing case.

    Each method returns None if its workaround cannot serve that case.
    """

    case: Case
    family: Family
    passes: Sequence[Sizes]  # the sizes of calls that are to be left alone
    on_gpu: bool

    def in_pieces(self, passing: Sizes) -> Change:
        """Return the patch that cuts each call into pieces no larger than `passing`."""
        whole = self.family.sizes(self.case)
        cut = {axis: _aligned(size, whole[axis]) for axis, size in passing.items() if size < whole[axis]}
        most = cut | {axis: size for axis, size in passing.items() if axis not in cut}
        if self.family.axes == "matrix_axes" and self.case.choices.get("backward") == "on":
            # In the backward pass a product's sizes swap roles, so all get the same limit.
            least = min((size for axis, size in cut.items() if axis != "batch"), default=math.inf)
            most = {axis: size if axis == "batch" else int(min(size, least)) for axis, size in most.items()}
        sizes = " and ".join(f"{size} {self.family.nouns.get(axis, axis)}" for axis, size in cut.items())
        method = self._prepared(f"partial(in_pieces, axes={self.family.axes}, most={most})")
        passes = self.passes if passing in self.passes else [passing, *self.passes]
        return self._patch("pieces", f"in pieces of at most {sizes}", Harm.PIECES, method, passes)

    def padded(self, multiples: Sizes) -> Change | None:
        """Return the patch that pads these sizes of a product with zeros, up to their `multiples`."""
        if not self.family.gemm_axes or not multiples.keys() <= {*self.family.gemm_axes, "batch"}:
            return None
        sizes = (f"{multiple} {self.family.nouns.get(axis, axis)}" for axis, multiple in multiples.items())
        # In the backward pass a product's sizes swap roles, so all are padded.
        every = dict.fromkeys(self.family.gemm_axes, max(multiples.values())) | multiples
        method = self._prepared(f"partial(padded, axes={self.family.axes}, multiples={every})")
        return self._patch("padding", f"padded to a multiple of {' and of '.join(sizes)}", Harm.PADDING, method, ())

    def laid_out(self, layout: str) -> Change | None:
        """Return the patch that runs the op on copies in this layout."""
        method = self.family.layouts.get(layout)
        return self._patch("layout", f"on a {layout} copy", Harm.LAYOUT, method, ()) if method else None

    def in_dtype(self, dtype: str) -> Change | None:
        """Return the patch that computes in the next wider dtype. Any other would lose digits or range."""
        if not self.family.can_change_dtype or dtype != WIDER.get(self.case.choices["dtype"]):
            return None
        method = f"partial(in_wider_dtype, wider={substitutes(self.case.choices['dtype'], dtype)})"
        return self._patch("dtype", f"in {dtype}", Harm.WIDER_DTYPE, self._with_any_backend(method), self.passes)

    def with_backend(self, backend: str) -> Change | None:
        """Return the patch that runs attention on this backend."""
        description = f"with the {backend} backend"
        if backend == "math":
            hook = Hook(ATTENTION, "exactly(math_attention, may_be_random=True)", self._condition(self.passes))
            return _change(Patch("backend", description, Harm.SIMPLER_OPS, (hook,)))
        if backend not in ("flash", "efficient"):
            return None
        # Only switches can choose a fused backend, and all threads share them. So they are set once.
        held = ", ".join(f"{theirs}={ours == backend}" for ours, theirs in _FUSED_BACKENDS.items())
        return _change(Patch("backend", description, Harm.BACKEND, (Hook((), f"hold_attention_backends({held})"),)))

    def from_simpler_ops(self) -> Change:
        description = "put together from simpler ops"
        return self._patch(SIMPLER_OPS, description, Harm.SIMPLER_OPS, "from_simpler_ops", self.passes)

    def native_batch_norm(self) -> Change:
        return self._patch("backend", "with torch's own kernel", Harm.BACKEND, "native_batch_norm", ())

    def bias_apart(self) -> Change:
        # torch decomposes a product with a bias into the product and a sum.
        method, ops = ("bias_apart", ()) if self.family.before_cutting else ("from_simpler_ops", ("addmm",))
        return self._patch("bias", "with the bias added apart", Harm.LAYOUT, method, self.passes, ops)

    def on_cpu(self) -> Change | None:
        if not self.family.can_move_to_cpu:
            return None
        return self._patch("cpu", "on the CPU", Harm.CPU, self._with_any_backend("on_cpu"), self.passes)

    def for_cure(self, cure: Change) -> Change | None:
        """Return the change that does to a program what `cure` does to the case, or None if there is none."""
        parts = [self._for_choice(name, value) for name, value in cure.choices.items()]
        if cure.env or cure.switches:
            parts.insert(0, Change(cure.env, {}, cure.switches))
        found = [part for part in parts if part]
        return merged(found) if found and found == parts else None

    def _for_choice(self, name: str, value: str) -> Change | None:
        match name, value:
            case "dtype", _:
                return self.in_dtype(value)
            case "layout", _:
                return self.laid_out(value)
            case "backend", _:
                return self.with_backend("math" if value == "manual" else value)
            case "impl", "manual":
                return self.from_simpler_ops()
            case "bias", "off":
                return self.bias_apart()
        return None

    def _prepared(self, method: str) -> str:
        """Return source for the workaround, wrapped in those that a call needs before it is split or padded."""
        for outer in reversed(self.family.before_cutting):
            method = f"partial({outer}, method={method})"
        return method

    def _with_any_backend(self, method: str) -> str:
        """Return source for the workaround, made to work if the program forces a GPU-only or fp16 backend."""
        return f"partial(with_any_backend, method={method})" if self.family.ops == ATTENTION else method

    def _condition(self, passes: Sequence[Sizes]) -> str | None:
        """Return source that selects the calls to work around: the family's, unless no larger than a pass."""
        conditions = [self.family.condition] if self.on_gpu and self.family.condition else []
        conditions += [f"larger_than({list(passes)}, {self.family.axes}(op, args))"] if passes else []
        return f"lambda op, args: {' and '.join(conditions)}" if conditions else None

    def _patch(
        self,
        name: str,
        description: str,
        harm: Harm,
        method: str,
        passes: Sequence[Sizes],
        ops: tuple[str, ...] = (),
    ) -> Change:
        hook = Hook(ops or self.family.ops, f"exactly({method})", self._condition(passes))
        return _change(Patch(name, description, harm, (hook,)))


def _change(patch: Patch) -> Change:
    return Change({}, {}, patches=(patch,))


def substitutes(own: str, dtype: str) -> str:
    """Return source for the dict that maps the dtype `own` to the wider `dtype`."""
    if dtype == "fp64":
        return f"{{torch.{DTYPES[own]}: torch.float64, torch.complex64: torch.complex128}}"
    return f"{{torch.{DTYPES[own]}: torch.{DTYPES[dtype]}}}"


def _aligned(size: int, whole: int) -> int:
    """Return the size rounded down to an aligned one, at which kernels are faster, if that adds no piece."""
    aligned = size - size % ALIGNMENT
    return aligned if aligned and -(-whole // aligned) == -(-whole // size) else size
