"""The `memcpy` op: a copy between host and device, or within the device."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from hangbisect.model.case import Case
from hangbisect.ops import spec
from hangbisect.ops.building import build_case
from hangbisect.ops.families import Family
from hangbisect.ops.recorded_tensors import RecordedTensor, from_arguments, is_dense, require, shared_dtype
from hangbisect.ops.shapes import parse_size
from hangbisect.ops.source import on_device, raw_bytes, wrong_values
from hangbisect.ops.spec import Body, Choice, Dim, Op, Param, ScriptContext

# The values of cudaMemcpyKind and hipMemcpyKind, which agree.
_KINDS = {"h2d": 1, "d2h": 2, "d2d": 3}
_ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


def _geometry(case: Case) -> tuple[int, int, int, int]:
    """Return the rows, then in bytes: their width, the source's pitch and the source's offset."""
    width = case.dims.get("width") or case.dims["size"]
    return case.dims.get("rows", 1), width, case.dims.get("pitch", width), OP.param(case, "offset")


def _source_bytes(case: Case) -> int:
    rows, width, pitch, offset = _geometry(case)
    return max(rows * pitch, offset + (rows - 1) * pitch + width)


def _body(case: Case, context: ScriptContext) -> Body:
    rows, width, pitch, offset = _geometry(case)
    dtype, item = raw_bytes(case, width, pitch, offset)
    direction, on_stream = case.choices["direction"], case.choices["async"] == "on"
    shape = (rows, width // item) if "rows" in case.dims else (width // item,)

    def zeros(sizes: tuple[int, ...], side: str) -> str:
        arguments = f"{', '.join(map(str, sizes))}, dtype={dtype}"
        if side == "d":
            return on_device("torch.zeros", arguments, case, context)
        return f"torch.zeros({arguments}{', pin_memory=True' if case.choices['pinned'] == 'on' else ''})"

    if pitch == width and not offset:
        source = zeros(shape, direction[0])
    else:
        strides = (pitch // item, 1)[-len(shape) :]
        whole = zeros((_source_bytes(case) // item,), direction[0])
        source = f"{whole}.as_strided({shape}, {strides}, {offset // item})"
    alloc = [f"source = {source}.random_(1, 128)", f"y = {zeros(shape, direction[2])}"]
    alloc += ["stream = torch.cuda.Stream()"] if on_stream else []
    if case.choices["method"] == "2d":
        alloc += _load_runtime(on_stream, context)
        arguments = f"y.data_ptr(), {width}, source.data_ptr(), {pitch}, {width}, {rows}, {_KINDS[direction]}"
        op = [
            f"status = copy_2d({arguments}{', stream.cuda_stream' if on_stream else ''})",
            "if status:",
            '    raise RuntimeError(f"{copy_2d.__name__} returned error {status}")',
        ]
    elif on_stream:
        op = ["with torch.cuda.stream(stream):", "    y.copy_(source, non_blocking=True)"]
    else:
        op = ["y.copy_(source)"]
    verify = wrong_values("not torch.equal(y.cpu(), source.cpu())", '"the copy differs from its source"')
    return Body(alloc, {"op": op}, verify=verify)


_FIND_RUNTIME = (
    'api, library = ("hip", "/libamdhip64") if torch.version.hip else ("cuda", "/libcudart")',
    "# By its full path: a bare name could load a second runtime beside torch's.",
    'paths = [line.split(None, 5)[5].strip() for line in open("/proc/self/maps") if library in line]',
)
_FIND_RUNTIME_ON_WINDOWS = (
    'api, library = ("hip", "/amdhip64") if torch.version.hip else ("cuda", "/cudart64")',
    "# Its name ends in a version. Only one that is loaded is taken, so that it is torch's.",
    'names = [library[1:] + end for end in ("", "_110", *(f"_{version}" for version in range(6, 30)))]',
    "paths = [name for name in names if ctypes.windll.kernel32.GetModuleHandleW(name)]",
)


def _load_runtime(on_stream: bool, context: ScriptContext) -> list[str]:
    return [
        "import ctypes",
        *(_FIND_RUNTIME_ON_WINDOWS if context.is_windows else _FIND_RUNTIME),
        "if not paths:",
        '    raise NotImplementedError(f"torch has not loaded {library[1:]}")',
        f'copy_2d = getattr(ctypes.CDLL(paths[0]), api + "Memcpy2D{"Async" if on_stream else ""}")',
        "pointer, size = ctypes.c_void_p, ctypes.c_size_t",
        f"copy_2d.argtypes = [pointer, size, pointer, size, size, size, ctypes.c_int{', pointer' * on_stream}]",
    ]


def _copied(case: Case) -> int:
    rows, width, _, _ = _geometry(case)
    return rows * width


def _memory(case: Case) -> int:
    return _source_bytes(case) + _copied(case)


def _on_host(case: Case) -> int:
    return {"h2d": _source_bytes(case), "d2h": _copied(case), "d2d": 0}[case.choices["direction"]]


def _needs_gpu(case: Case) -> str | None:
    parts = (("method", "2d", "a 2D copy"), ("async", "on", "a stream"), ("pinned", "on", "pinned memory"))
    return next((part for choice, value, part in parts if case.choices[choice] == value), None)


def _from_copy(target: RecordedTensor, source: RecordedTensor, non_blocking: bool = False) -> Case:
    require(not non_blocking and all(target[key] == source[key] for key in ("shape", "dtype")))
    require(is_dense(source) and is_dense(target))
    places = tuple(tensor["device"].partition(":")[0] for tensor in (source, target))
    direction = {("cpu", "cuda"): "h2d", ("cuda", "cpu"): "d2h"}[places]
    size = math.prod(source["shape"]) * _ITEM_BYTES[source["dtype"]]
    return build_case(OP, size, {"dtype": shared_dtype(source), "direction": direction})


def _from_to_copy(
    source: RecordedTensor, device: RecordedTensor, dtype: Mapping[str, str] | None = None, **others: Any
) -> Case:
    plain = (None, False, {"torch": "strided"}, {"torch": "preserve_format"}, {"torch": "contiguous_format"})
    require(all(value in plain for value in others.values()))
    return _from_copy(source | device | {"dtype": dtype["torch"] if dtype else source["dtype"]}, source)


def _family(case: Case) -> Family | None:
    if case.choices["method"] != "torch":
        return None
    row = "width" if "width" in case.dims else "size"
    dims: dict[str, tuple[str, ...]] = {"bytes": tuple(dim for dim in ("rows", row) if dim in case.dims)}
    if "rows" in case.dims and case.dims.get("pitch", 0) > case.dims[row]:
        dims = {"bytes": (row,), "rows": ("rows",)}
    on_device = [side == "d" for side in case.choices["direction"].split("2")]
    condition = f"copies_between({on_device[0]}, {on_device[1]}, args)"
    return Family(
        ("copy_",),
        "copy_axes",
        dims,
        tuple(dims),
        condition=condition,
        can_change_dtype=False,
        can_move_to_cpu=False,
    )


OP = Op(
    "memcpy",
    summary="Copy bytes, verify them and give GB/s. On a CPU it copies from host to host.",
    example="32x8MiB --pitch 80MiB --pinned --method 2d",
    usage="SIZE|ROWSxWIDTH",
    shapes=(("size",), ("rows", "width")),
    in_bytes=True,
    dims=(Dim("pitch", None, "Bytes from one row of the source to the next"),),
    choices=(
        Choice("direction", tuple(_KINDS), "From host or device, to host or device"),
        Choice("pinned", spec.SWITCH, "Pin the host's buffer"),
        Choice("async", spec.SWITCH, "Copy on a side stream, without blocking", extra=True),
        Choice("method", ("torch", "2d"), "Tensor.copy_, or the runtime's Memcpy2D", extra=True),
    ),
    params=(
        Param(
            "offset",
            0,
            "Bytes before the source's first row",
            functools.partial(parse_size, in_bytes=True, least=0),
        ),
    ),
    body=_body,
    memory=_memory,
    on_host=_on_host,
    bytes_moved=_copied,
    objection=lambda case: "the pitch is less than the width" if _geometry(case)[2] < _geometry(case)[1] else None,
    needs_gpu=_needs_gpu,
    rocm_library="HIP",
    recognisers={"aten.copy_": from_arguments(_from_copy), "aten._to_copy": from_arguments(_from_to_copy)},
    family=_family,
)
