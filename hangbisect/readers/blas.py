"""Reads a matrix product from the logs and error messages of BLAS libraries and torch."""

import re
from collections.abc import Mapping
from dataclasses import replace

from hangbisect.ops.definitions.matmul import LAYOUTS
from hangbisect.readers import command_line
from hangbisect.readers.reader_types import GARBLED, OTHER_DTYPE, Ending, Passage, Reading, Skipped, Wanted, dropped

_DTYPES = {
    **dict.fromkeys(("f16_r", "h", "Half"), "fp16"),
    **dict.fromkeys(("bf16_r", "BFloat16"), "bf16"),
    **dict.fromkeys(("f32_r", "s", "float", "tf32"), "fp32"),
}
_TYPE_NUMBERS = {"0": "f32_r", "2": "f16_r", "14": "bf16_r"}  # the same in CUDA and HIP
_PRODUCT = re.compile(r"matmul|gemm(?:_strided)?(?:_batched)?(?:_ex)?")
# Maps rocblas-bench's options, and the keys of a profile line, to hipblaslt-bench's names for them.
_LONG_NAMES = {
    spelling: name
    for name, spellings in {
        "function": ("f", "rocblas_function"),
        "precision": ("r",),
        "activation_type": ("activation",),
        "transA": ("transposeA",),
        "transB": ("transposeB",),
        "batch_count": ("batch",),
        **{size: (size.upper(), f"size{size}") for size in "mnk"},
    }.items()
    for spelling in spellings
}
_IN_THE_CASE = ("function", "precision", "m", "n", "k", "batch_count", "transA", "transB", "a_type", "bias_vector")
# These options say how a benchmark runs or counts, or follow from other options.
_NO_PART_OF_THE_PRODUCT = (
    *("api_method", "algo_method", "any_stride", "call_count", "device", "flush", "rotating", "initialization"),
    *("i", "iters", "j", "cold_iters", "v", "verify", "norm_check", "print_kernel_info", "use_gpu_timer"),
    *("atomics_mode", "atomics_allowed", "atomics_not_allowed", "kernel_name", "solution_name"),
    *("scale_type", "bias_type", "bias_source", "aux_type"),
)
_IGNORED = frozenset((*_IN_THE_CASE, *_NO_PART_OF_THE_PRODUCT))
_OFF = re.compile(r"0(?:\.0*)?|none|None|false")
_ONE = re.compile(r"1(?:\.0*)?")
OPTIONS = frozenset(
    (*_IGNORED, *_LONG_NAMES, "alpha", "beta", "algo", "solution_index", "flags", "activation_type", "compute_type")
) | {name for x in "abcd" for name in (f"ld{x}", f"stride_{x}", f"{x}_type", f"scale{x.upper()}")}

_LOGGED_OPENINGS = (
    "function precision transA transB m n k alpha",
    "function transA transB m n k alpha",
    "api_method m n k lda",
    "m n k lda",
)
_TUNED = re.compile(
    r"(?P<kind>\w+)TunableOp_(?P<precision>.+?)_[NT]{2}\W+(?P<transA>[nt])(?P<transB>[nt])"
    r"_(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)(?:_B_(?P<batch_count>\d+))?(?:_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldc>\d+))?\b",
    re.IGNORECASE,
)
_ERROR = re.compile(
    r"transpose_mat1(?P<transA>[01tn])transpose_mat2(?P<transB>[01tn])m(?P<m>\d+)n(?P<n>\d+)k(?P<k>\d+)"
    r"(?P<first_ld>mat1_ld|lda)(?:(?P<lda>\d+)(?:mat2_ld|ldb)(?P<ldb>\d+)(?:result_ld|ldc)(?P<ldc>\d+)"
    r"(?:abc?Type(?P<a_type>\d+)(?:cType(?P<c_type>\d+))?(?=c))?)?"
)


def read_command(passage: Passage) -> Reading:
    """Read a command line of rocblas-bench or hipblaslt-bench."""
    command = command_line.parse(passage, _LONG_NAMES, OPTIONS)
    options, is_lt = command.options, command.head[0].endswith("hipblaslt-bench")
    function = options.get("function", "matmul")
    if not _PRODUCT.fullmatch(function):
        return read_product(options)
    # These logs give the dtypes late in the line, so a line without them is incomplete, and not using the default.
    has_types = function.endswith("_ex") or "api_method" in options
    last_logged = "batch_count" if "batched" in function else "compute_type" if has_types or is_lt else "ldc"
    ends_in_a_size = command.ending is Ending.CUT and list(options)[-1:] == ["batch_count"]
    if command.may_be_cut(_LOGGED_OPENINGS) and (last_logged not in options or ends_in_a_size):
        return command_line.UNFINISHED
    if has_types and not options.keys() & {"a_type", "precision"}:
        return GARBLED
    return read_product({"precision": "f16_r" if is_lt else "f32_r", "transA": "N", "transB": "N"} | options)


def read_profile(passage: Passage) -> Reading:
    """Read a line of ROCBLAS_LAYER=4, or of HIPBLASLT_LOG_MASK=64."""
    fields = _profile_fields(passage.text)
    if named := re.fullmatch(r"rocblas_(?:([hsdcz])(?=gemm))?(\w+?)(?:_64)?", fields["function"]):
        fields |= {"function": named[2], "precision": named[1] or fields.get("a_type", "")}
    return read_product(fields)


def _profile_fields(text: str) -> dict[str, str]:
    inside = text[text.index("{") + 1 : text.index("}")]
    pairs = re.findall(r"(?:^|,)(\w+):([^,]*)", re.sub(r"""[\s"']""", "", inside))
    return {_LONG_NAMES.get(name, name): value for name, value in pairs}


def read_tensile_error(passage: Passage) -> Reading:
    """Read the product that rocBLAS or hipBLASLt prints when Tensile has no kernel for it, or its kernel fails."""
    fields = _profile_fields(passage.text)
    if not fields.keys() >= {"a_type", "batch_count"}:
        return GARBLED
    batched = "gemm_strided_batched" if fields.pop("strided_batch", "true") == "true" else "gemm_batched"
    for matrix in "abcd":
        fields.pop(matrix, None)  # its address
        if fields.get(f"row_stride_{matrix}") == "1":
            del fields[f"row_stride_{matrix}"]
        if f"col_stride_{matrix}" in fields:
            fields[f"ld{matrix}"] = fields.pop(f"col_stride_{matrix}")
    return read_product(fields | {"function": batched})


def read_tuned(passage: Passage) -> Reading:
    """Read a row of TunableOp's results, or of its untuned products. It may end in a profile line."""
    if passage.text.startswith("Scaled"):
        return OTHER_DTYPE
    row = _TUNED.match(passage.text)
    if not row:
        return GARBLED
    if passage.ending is not Ending.LINE and row.end() == len(passage.text) and not row["ldc"]:
        return command_line.UNFINISHED
    fields = _profile_fields(passage.text) if "}" in passage.text else {}
    fields |= {name: value for name, value in row.groupdict().items() if value}
    kind = fields.pop("kind")
    fields["function"] = "gemm_strided_batched" if kind == "GemmStridedBatched" else "gemm"
    if fields["precision"] == "tf32":
        fields["compute_type"] = "tf32"
    return read_product(fields | {"bias_vector": "true" if kind == "GemmAndBias" else "false"})


def read_error(passage: Passage) -> Reading:
    """Read torch's message when cublasLtMatmul or hipblasLtMatmul fails."""
    error = _ERROR.match("".join(passage.text.split()))
    if not error:
        return GARBLED
    fields = {name: value for name, value in error.groupdict().items() if value}
    # torch words this error in two ways: one comes from a function that adds a bias, the other may be for a batch.
    has_bias = fields.pop("first_ld") == "mat1_ld"
    remarks = {} if has_bias else {"batch": "does not give its batch count, which is taken to be 1"}
    if "a_type" not in fields:
        remarks["dtype"] = "does not give its dtype, so it has fp32 or that of --dtype"
    fields |= {
        name: _TYPE_NUMBERS.get(fields[name], fields[name]) for name in ("a_type", "c_type") if name in fields
    }
    fields |= {name: "T" if fields[name] in "1t" else "N" for name in ("transA", "transB")}
    product = read_product(fields | {"precision": "f32_r", "bias_vector": "true" if has_bias else "false"})
    return replace(product, remarks={**product.remarks, **remarks}) if isinstance(product, Wanted) else product


def read_product(fields: Mapping[str, str]) -> Reading:
    """Read a product whose fields have the names of hipblaslt-bench's options."""
    function = fields.get("function", "matmul")
    if not _PRODUCT.fullmatch(function):
        return Skipped("is not a matrix product", function[:40])
    m, n, k = (int(fields[name]) for name in "mnk")
    batch = int(fields["batch_count"] if "batched" in function else fields.get("batch_count", 1))
    a, b = ({"N": False, "T": True, "C": True}[fields[name].upper()] for name in ("transA", "transB"))
    dtype = _DTYPES.get(fields.get("a_type") or fields["precision"])
    if dtype is None:
        return OTHER_DTYPE
    bias = not _OFF.fullmatch(fields.get("bias_vector", "false"))
    dense = {"lda": k if a else m, "ldb": n if b else k, "ldc": m, "ldd": m}
    dense |= {"stride_a": m * k, "stride_b": k * n, "stride_c": m * n, "stride_d": m * n}
    lost = {
        name: f"{value} ({_DTYPES[value]})" if value in _DTYPES else value
        for name, value in fields.items()
        if not _is_kept(name, value, dtype, dense, batch)
    }
    if "batched" in function and "strided" not in function:
        lost["a pointer to each matrix"] = f"({function})"
    # BLAS is column-major, so its A is torch's second matrix, its m torch's columns and its n torch's rows.
    if not b and batch == 1 and (a or bias):
        options = {"tokens": n, "dtype": dtype, "bias": bias, "layout": "contiguous" if a else "transposed"}
        return Wanted("linear", (m, k), options, remarks=dropped(lost))
    if bias:
        lost["a bias"] = ""
    return Wanted("matmul", (batch, n, m, k), {"dtype": dtype, "layout": LAYOUTS[b, a]}, remarks=dropped(lost))


def _is_kept(name: str, value: str, dtype: str, dense: Mapping[str, int], batch: int) -> bool:
    """Return whether this field's value survives in the case, and so need not be reported as dropped."""
    if name in dense:
        return value == str(dense[name]) or (batch == 1 and name.startswith("stride"))
    if name in ("b_type", "c_type", "d_type"):
        return _DTYPES.get(value) == dtype
    if name == "compute_type":
        return value.removeprefix("c_") in ("f32_r", "s")
    return name in _IGNORED or bool((_ONE if name == "alpha" else _OFF).fullmatch(value))
