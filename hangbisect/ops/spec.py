"""`Op`, the declaration of an op, and the types of its parts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hangbisect.model.call import Call
from hangbisect.model.case import Case
from hangbisect.ops.families import Family

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
SWITCH = ("off", "on")


@dataclass(frozen=True)
class ScriptContext:
    """What a script needs to know besides its case."""

    device: str = "cpu"
    torch: str | None = None  # the version under test, where an API has moved
    setup: str | None = None
    unset: tuple[str, ...] = ()  # flags that a case runs without, unless it sets them
    check: bool = False
    function: str | None = None  # a pickled callable
    backend: str = "cpu"
    is_windows: bool = False

    @property
    def sync(self) -> list[str]:
        return [] if self.device == "cpu" else ["torch.cuda.synchronize()"]


@dataclass(frozen=True)
class Dim:
    """A dim that is also an option. Its default is a size, the dim to copy, or None to leave it out."""

    name: str
    default: int | str | None
    help: str


@dataclass(frozen=True)
class Choice:
    """An option with a few named values, which the search tries as cures."""

    name: str
    values: tuple[str, ...]  # the first is the default
    help: str
    # Whether it is an optional extra: shrinking tries to reset it to the default, and no cure turns it on.
    extra: bool = False


@dataclass(frozen=True)
class Param:
    """An option that the search never varies. It is left out of the case at its default."""

    name: str
    default: Any
    help: str
    parse: Callable[[str], Any]

    def stored(self, text: str | None, dims: Mapping[str, int]) -> Any:
        """Return the value to store in a case with these dims for the typed text. None means the default."""
        return self.default if text is None else self.parse(text)


@dataclass(frozen=True)
class BlockReference:
    """How `--check` recomputes a block of the result in float64.

    `got` is Python for the result as (groups, rows, ...). `want` are lines that set the variable `want` for the
    slices `[some, rows]`. They avoid the function under test, which may be broken on the CPU too.
    """

    inputs: Sequence[str]
    got: str
    groups: int
    rows: int
    row_values: int  # the number of values in the widest intermediate of one row
    want: Sequence[str]
    typical: str = "1"  # Python for the size of a typical value in those rows
    uses_cudnn: bool = False  # cuDNN has TF32 on by default


@dataclass(frozen=True)
class Body:
    """The lines of a script that are specific to one op.

    `codegen` adds phases, loops, timing and checks around them.
    """

    alloc: Sequence[str]  # lines that make the inputs
    stages: Mapping[str, Sequence[str]]  # the lines of each phase, which leave the result in `y`
    reference: BlockReference | None = None
    verify: Sequence[str] = ()  # lines for the op's own check. Under `--check` they can use `value_checks`
    # The tensors whose gradients, under a workaround, are compared with those from running the same lines in
    # float64.
    differentiable: Sequence[str] = ()  # only for an op that has no `reference`
    changes_inputs: bool = False

    def all_stages(self, case: Case) -> dict[str, Sequence[str]]:
        """Return the stages, and the backward pass if the case has one."""
        # Given a gradient, backward() first imports sympy, which takes as long as fifteen probes.
        backward = {"backward": ["(y * torch.randn_like(y)).mean().backward()"]}
        return {**self.stages, **(backward if case.choices.get("backward") == "on" else {})}


@dataclass(frozen=True)
class Op:
    """The definition of one op. The fields without a default are enough to make it a command."""

    name: str
    summary: str
    example: str
    usage: str  # the shape, as --help shows it
    shapes: tuple[tuple[str, ...], ...]  # the dims that a shape gives, for each rank that it may have
    body: Callable[[Case, ScriptContext], Body]
    memory: Callable[[Case], int]  # bytes that its tensors take
    dims: tuple[Dim, ...] = ()
    choices: tuple[Choice, ...] = ()
    params: tuple[Param, ...] = ()
    recorded: tuple[str, ...] = ()  # params that come from a trace, and are not options
    in_bytes: bool = False
    on_host: Callable[[Case], int] = lambda case: 0  # the bytes of `memory` that are on the host
    flops: Callable[[Case], int] = lambda case: 0
    bytes_moved: Callable[[Case], int] = lambda case: 0
    objection: Callable[[Case], str | None] = lambda case: None  # why the case makes no sense
    needs_gpu: Callable[[Case], str | None] = lambda case: None  # what in the case needs a GPU
    floors: Callable[[Case], Mapping[str, int]] = lambda case: case.floors  # the minimum sizes that are not 1
    # Whether the first case's result can serve as the second's `x`, in place of the first line of `Body.alloc`.
    can_feed: Callable[[Case, Case], bool] = lambda before, case: False
    rocm_library: str | None = None  # where it usually runs on ROCm
    # By a recorded op's name, such as `aten.addmm`: a function that converts such a call to a case of this op. It
    # raises ValueError if the call does not match exactly. `recorded_tensors` has helpers for these functions.
    recognisers: Mapping[str, Callable[[Call], Case]] = field(default_factory=dict)
    # The aten ops and axes that a workaround for the case may use. None if no workaround can reach it.
    family: Callable[[Case], Family | None] = lambda case: None
    # Given an `aten` case of a backend's own op that this op dispatches to, returns this op's case of the same
    # sizes.
    choosing_case: Callable[[Case], Case | None] = lambda case: None

    def param(self, case: Case, name: str) -> Any:
        """Return the case's value for this param, or its default."""
        return case.params.get(name, next(param.default for param in self.params if param.name == name))


DTYPE = Choice("dtype", tuple(DTYPES), "The tensors' type. torch's own spellings work too")
INPUTS = Choice("inputs", ("device", "copied"), "Make inputs on the device, or copy them to it", extra=True)
BIAS = Choice("bias", ("on", "off"), "Add a bias")
BACKWARD = Choice("backward", SWITCH, "Run the backward pass too", extra=True)
REPEAT = Dim("repeat", None, "Run the op this many times in its process")


def layout(*others: str, help: str) -> Choice:
    """Return the choice between contiguous tensors and these other layouts."""
    return Choice("layout", ("contiguous", *others), help, extra=True)


def item_size(case: Case) -> int:
    """Return the bytes in one value of the case's dtype."""
    return 4 if case.choices["dtype"] == "fp32" else 2
