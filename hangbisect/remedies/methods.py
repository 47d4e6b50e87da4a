"""Each method as a patch for one case: the hooks that it adds to workaround.py, and its description."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hangbisect.model.case import Case, Change, Harm, Hook, Patch, merged
from hangbisect.ops.aten import tensor_tables
from hangbisect.ops.families import ALIGNMENT, ATTENTION, CONVOLUTIONS, Family, Sizes
from hangbisect.ops.matmul import LAYOUTS
from hangbisect.ops.spec import DTYPES

WIDER = {"fp16": "fp32", "bf16": "fp32", "fp32": "fp64"}

_BACKENDS = {"flash": "flash", "efficient": "mem_efficient", "cudnn": "cudnn", "math": "math"}


@dataclass(frozen=True)
class Methods:
    """The ways around one failing case. `passes` are the sizes of calls that are to be left alone."""

    case: Case
    family: Family
    passes: Sequence[Sizes]
    on_gpu: bool

    def in_pieces(self, passing: Sizes) -> Change:
        whole = self.family.sizes(self.case)
        cut = {axis: _aligned(size, whole[axis]) for axis, size in passing.items() if size < whole[axis]}
        most = cut | {axis: size for axis, size in passing.items() if axis not in cut}
        if self.family.axes == "matrix_axes" and self.case.choices.get("backward") == "on":
            # In the backward pass each size of a product takes the place of another.
            least = min((size for axis, size in cut.items() if axis != "batch"), default=math.inf)
            most = {axis: size if axis == "batch" else int(min(size, least)) for axis, size in most.items()}
        sizes = " and ".join(f"{size} {self.family.nouns.get(axis, axis)}" for axis, size in cut.items())
        methods = ["bias_apart"] if self.family.ops == CONVOLUTIONS else []
        methods.append(f"partial(in_pieces, axes={self.family.axes}, most={most})")
        passes = self.passes if passing in self.passes else [passing, *self.passes]
        return self._made("pieces", f"in pieces of at most {sizes}", Harm.PIECES, methods, passes)

    def padded(self, multiples: Sizes) -> Change:
        sizes = (f"{multiple} {self.family.nouns.get(axis, axis)}" for axis, multiple in multiples.items())
        # In the backward pass each size of a product takes the place of another.
        every = dict.fromkeys(self.family.gemm_axes, max(multiples.values())) | multiples
        methods = ["bias_apart"] if self.family.ops == CONVOLUTIONS else []
        methods.append(f"partial(padded, axes={self.family.axes}, multiples={every})")
        return self._made("padding", f"padded to a multiple of {' and of '.join(sizes)}", Harm.PADDING, methods, ())

    def laid_out(self, layout: str) -> Change | None:
        innermost = None
        if self.case.op in ("linear", "ffn"):  # the product takes the weight transposed
            innermost = {"mat2": -2 if layout == "contiguous" else -1}
        elif self.case.op == "matmul":
            flips = next(flips for flips, name in LAYOUTS.items() if name == layout)
            first, second = (-2 if flipped else -1 for flipped in flips)
            method = f"partial(matrices_laid_out, first={first}, second={second})"
            return self._made("layout", f"on copies laid out as {layout}", Harm.LAYOUT, [method], ())
        elif layout == "channels-last":
            innermost = {"input": 1, "weight": 1, "grad_output": 1}
        elif layout != "contiguous":
            return None
        method = f"partial(laid_out, innermost={innermost})" if innermost else "contiguous"
        return self._made("layout", f"on a {layout} copy", Harm.LAYOUT, [method], ())

    def in_dtype(self, dtype: str) -> Change | None:
        own = self.case.choices["dtype"]
        # An aten case's tensors name their dtype only where it is not the case's.
        only_others = self.case.op == "aten" and all("dtype" in tensor for tensor in tensor_tables(self.case))
        if self.case.op == "memcpy" or only_others:
            return None
        if dtype not in (WIDER[own], "bf16" if own == "fp16" else None):
            return None  # any other would cost too many digits, or too much range
        harm = Harm.WIDER_DTYPE if dtype == WIDER[own] else Harm.COARSER_DTYPE
        # Flash attention, which the program may insist on, has only half precision.
        methods = ["partial(with_backends, math=True)"] if self.family.ops == ATTENTION else []
        methods.append(f"partial(in_dtype, dtypes={substitutes(own, dtype)})")
        return self._made("dtype", f"in {dtype}", harm, methods, self.passes)

    def with_backend(self, backend: str) -> Change | None:
        if backend not in ("flash", "efficient", "math"):
            return None
        # The math backend takes any mask or size that the other refuses.
        enabled = {backend} if self.case.choices["backend"] == "math" else {backend, "math"}
        switches = ", ".join(f"{theirs}={ours in enabled}" for ours, theirs in _BACKENDS.items())
        harm = Harm.SIMPLER_OPS if backend == "math" else Harm.BACKEND
        return self._made(
            "backend", f"with the {backend} backend", harm, [f"partial(with_backends, {switches})"], self.passes
        )

    def from_simpler_ops(self) -> Change:
        return self._made(
            "simpler ops", "put together from simpler ops", Harm.SIMPLER_OPS, ["from_simpler_ops"], self.passes
        )

    def native_batch_norm(self) -> Change:
        return self._made("backend", "with torch's own kernel", Harm.BACKEND, ["native_batch_norm"], ())

    def bias_apart(self) -> Change:
        ops, method = (
            (CONVOLUTIONS, "bias_apart") if self.family.ops == CONVOLUTIONS else (("addmm",), "from_simpler_ops")
        )
        return self._made("bias", "with the bias added apart", Harm.LAYOUT, [method], self.passes, ops)

    def on_cpu(self) -> Change:
        methods = ["partial(with_backends, flash=True, math=True)"] if self.family.ops == ATTENTION else []
        return self._made("cpu", "on the CPU", Harm.CPU, [*methods, "on_cpu"], self.passes)

    def for_cure(self, cure: Change) -> Change | None:
        """The cure of a case, as what does the same to a program. None if nothing does."""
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

    def _made(
        self,
        name: str,
        description: str,
        harm: Harm,
        methods: Sequence[str],
        passes: Sequence[Sizes],
        ops: tuple[str, ...] = (),
    ) -> Change:
        conditions = [self.family.condition] if self.on_gpu and self.family.condition else []
        conditions += [f"beyond({list(passes)}, {self.family.axes}(op, a))"] if passes else []
        when = f"lambda op, a: {' and '.join(conditions)}" if conditions else None
        hooks = tuple(Hook(ops or self.family.ops, method, when) for method in methods)
        return Change({}, {}, patches=(Patch(name, description, harm, hooks),))


def substitutes(own: str, dtype: str) -> str:
    """Python for the table by which tensors of one dtype are cast to the other."""
    if dtype == "fp64":
        return f"{{torch.{DTYPES[own]}: torch.float64, torch.complex64: torch.complex128}}"
    return f"{{torch.{DTYPES[own]}: torch.{DTYPES[dtype]}}}"


def _aligned(size: int, whole: int) -> int:
    """Kernels are faster at aligned sizes, so take one where that costs no further piece."""
    aligned = size - size % ALIGNMENT
    return aligned if aligned and -(-whole // aligned) == -(-whole // size) else size
