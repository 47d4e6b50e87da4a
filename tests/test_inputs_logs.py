"""What libraries log and torch raises: whole, typed, wrapped, cut and run together."""

from pathlib import Path

import pytest

from hangbisect import UsageError
from hangbisect.codegen.kinds import describe
from hangbisect.readers.load import load

GEMM_EX = (
    "./rocblas-bench -f gemm_ex --transposeA T --transposeB N -m 1536 -n 77 -k 640 --alpha 1 --a_type bf16_r "
    "--lda 640 --b_type bf16_r --ldb 640 --beta 0 --c_type bf16_r --ldc 1536 --d_type bf16_r --ldd 1536 "
    "--compute_type f32_r --algo 0 --solution_index 0 --flags 0"
)
BATCHED = (
    "./rocblas-bench -f gemm_strided_batched -r f16_r --transposeA N --transposeB N -m 80 -n 300 -k 200 --alpha 1 "
    "--lda 80 --stride_a 16000 --ldb 200 --stride_b 60000 --beta 0 --ldc 80 --stride_c 24000 --batch_count 120"
)
LT = (
    "hipblaslt-bench --api_method c -m 320 -n 96 -k 48 --lda 320 --ldb 48 --ldc 320 --ldd 320  --stride_a 0 "
    "--alpha 1.000000 --beta 0.000000 --transA N --transB N --batch_count 1 --bias_vector --bias_source d "
    "--a_type bf16_r --b_type bf16_r --c_type bf16_r --d_type bf16_r --compute_type f32_r --activation_type none"
)
VIDEO = (
    "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convbfp16 -n 2 -c 48 --in_d 17 -H 60 -W 104 -k 96 "
    "--fil_d 3 -y 1 -x 5 --pad_d 0 -p 0 -q 2 --conv_stride_d 2 -u 1 -v 1 --dilation_d 1 -l 1 -j 12 --spatial_dim 3 "
    "--in_layout NDHWC --fil_layout NDHWC --out_layout NDHWC -m conv -g 12 -F 1 -t 1"
)
PROFILE = (
    "- { rocblas_function: \"rocblas_sgemm_strided_batched\", transA: 'N', transB: 'T', M: 40, N: 50, K: 60, "
    "lda: 40, ldb: 50, ldc: 40, batch_count: 12, call_count: 3 }"
)
TUNED = "GemmStridedBatchedTunableOp_Half_TN,tn_640_770_128_B_20_ld_128_128_640,Gemm_Rocblas_7,0.02"
ERROR = (
    "RuntimeError: CUDA error: HIPBLAS_STATUS_NOT_SUPPORTED when calling hipblasLtMatmul with transpose_mat1 1 "
    "transpose_mat2 0 m 1280 n 154 k 2048 mat1_ld 2048 mat2_ld 2048 result_ld 1280 abcType 14 "
    "computeType 2 scaleType 0"
)
TENSILE = (
    'rocBLAS error: No Tensile solution found for { a_type: "bf16_r", b_type: "bf16_r", c_type: "bf16_r", d_type: '
    "\"bf16_r\", compute_type: \"f32_r\", transA: 'T', transB: 'N', M: 50, N: 70, K: 20, alpha: 1, "
    "row_stride_a: 1, col_stride_a: 20, row_stride_b: 1, col_stride_b: 20, row_stride_c: 1, col_stride_c: 50, "
    "row_stride_d: 1, col_stride_d: 50, beta: 0, batch_count: 12, strided_batch: true, stride_a: 1000, "
    "stride_b: 1400, stride_c: 3500, stride_d: 3500, atomics_mode: atomics_allowed }"
)
LOGGED = {
    TENSILE: "matmul 12x70x50x20 bf16 layout=transposed",
    GEMM_EX: "linear 1536x640 bf16 tokens=77 bias=off",
    BATCHED: "matmul 120x300x80x200 fp16",
    LT: "linear 320x48 bf16 tokens=96 layout=transposed",
    VIDEO: "conv 2x48x17x60x104 bf16 out_channels=96 bias=off layout=channels-last "
    "kernel=3x1x5 stride=2x1x1 padding=0x0x2 dilation=1x1x12 groups=12",
    PROFILE: "matmul 12x50x40x60 fp32 layout=transposed-first",
    TUNED: "matmul 20x770x640x128 fp16 layout=transposed",
    ERROR: "linear 1280x2048 bf16 tokens=154",
}
each_logged = pytest.mark.parametrize("line", LOGGED, ids=lambda line: LOGGED[line][:20])


def read(text):
    """The cases, and the notes or the refusal."""
    Path("run.log").write_bytes(text.encode())
    try:
        shapes = load("run.log", {})
    except UsageError as error:
        return [], str(error)
    return [describe(entry.case) for entry in shapes.entries], " ".join(shapes.skip_notes())


@each_logged
@pytest.mark.parametrize("frame", ["{}\n", "\ufeff{} \r\n\r\n", "[rank1]: 12:00:01 \x1b[31m{}\x1b[0m\n"])
def test_a_logged_call_is_read_exactly(line, frame):
    assert read(frame.format(line)) == ([LOGGED[line]], "")


@each_logged
@pytest.mark.parametrize("trim", [str, str.strip])
def test_a_call_that_is_wrapped_at_any_width_is_never_another_case(line, trim):
    widths = range(60, len(line))
    pieces = ([trim(line[at : at + width]) + "\n" for at in range(0, len(line), width)] for width in widths)
    results = [read("".join(rows))[0] for rows in pieces]
    assert all(cases in ([], [LOGGED[line]]) for cases in results)
    assert sum(map(len, results)) > 0.8 * len(widths)


@each_logged
def test_a_call_that_is_cut_anywhere_is_never_another_case_in_silence(line):
    for end in range(len(line)):
        cases, notes = read(line[:end])
        assert cases in ([], [LOGGED[line]]) or "does not give its dtype" in notes, line[:end]


def test_two_writers_on_one_line():
    for first in (GEMM_EX, BATCHED, LT, VIDEO):
        for second in {GEMM_EX, BATCHED, LT, VIDEO} - {first}:
            assert read(f"{first}{second}\n\n") == ([LOGGED[first], LOGGED[second]], "")
    cases, notes = read(f"{BATCHED[:87]}{GEMM_EX}\n{BATCHED[87:]}\n")
    assert cases == [LOGGED[GEMM_EX]] and "cut short" in notes


@pytest.mark.parametrize("count", [3, 70_000, 2**17])
def test_the_lines_around_a_power_cut(count):
    nuls = "\0" * count
    cases, notes = read(f"{nuls}{GEMM_EX}\n{BATCHED[:-1]}{nuls}{LT}\n{nuls}")
    assert cases == [LOGGED[GEMM_EX], LOGGED[LT]] and "line 2 is a logged call that seems cut short" in notes


@pytest.mark.parametrize(
    ("text", "case"),
    [
        ("rocblas-bench -f gemm -m 5 -n 6 -k 7 --transposeB T -i 9", "matmul 6x5x7 fp32 layout=transposed-first"),
        ("$ hipblaslt-bench -m 5 -n 6 \\\n    -k 7 --transA=T 2>&1 | tee x", "linear 5x7 fp16 tokens=6 bias=off"),
        (
            "`MIOpenDriver conv -W 9 -H 8 -c 2 -n 1 -k 2 -x 1 -y 1 -b 1 -F 1`",
            "conv 1x2x8x9 fp32 kernel=1x1 padding=0x0",
        ),
        (
            "MIOpenDriver convfp16 --batchsize 1 -c 4 -H 8 -W 8 -k 2 -y 3 -x 3 -p 1 -q 1 -u 2 -v 2 -Y 1 -m trans\n",
            "conv 1x4x8x8 fp16 out_channels=2 bias=off backward=on stride=2x2 output_padding=1x0 transposed=on",
        ),
        (
            "GemmAndBiasTunableOp_float_TN,tn_5_6_7_ld_7_7_5,BLAS_PARAMS: - { function: matmul, M: 5, N: 6, K: 7, "
            "transA: t, transB: n, a_type: f32_r, activation: None }",
            "linear 5x7 fp32 tokens=6",
        ),
        (
            TENSILE.replace("{ ", "{ a: 0x7f20, ").replace("b_type", "b: 0x7f40, b_type") + "hipErrorNotFound",
            LOGGED[TENSILE],
        ),
        ('"GemmTunableOp_BFloat16_NN";"nn_5_6_7";"Default";0,1', "matmul 6x5x7 bf16"),
        (
            "- { function: matmul, M: 5, N: 6, K: 7, transA: T, transB: N, bias_vector: false, a_type: f16_r }",
            "linear 5x7 fp16 tokens=6 bias=off",
        ),
    ],
)
def test_other_spellings(text, case):
    assert read(text) == ([case], "")


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (GEMM_EX.replace("--lda 640", "--lda 1920"), "line 2 has lda 1920, which is dropped"),
        (GEMM_EX.replace("--d_type bf16_r", "--d_type f32_r"), "d_type f32_r (fp32), which is dropped"),
        (GEMM_EX.replace("--beta 0", "--beta 1"), "beta 1"),
        (BATCHED.replace("--stride_a 16000", "--stride_a 0"), "stride_a 0"),
        (LT.replace("none", "gelu"), "activation_type gelu"),
        (LT.replace("--transB N", "--transB T"), "a bias, which is dropped"),
        (LT + " --future_option 3", "future_option 3"),
        (TENSILE.replace("col_stride_a: 20", "col_stride_a: 60"), "lda 60"),
        (TENSILE.replace("row_stride_b: 1", "row_stride_b: 2"), "row_stride_b 2"),
        (TENSILE.replace("strided_batch: true", "strided_batch: false"), "a pointer to each matrix"),
        (VIDEO + " -S 85", "S 85"),
        ("MIOpenDriver conv -c 3 -H 8 -W 8 -k 4 -y 1 -x 1", "the driver's batchsize 100"),
        (ERROR.partition(" abcType")[0], "does not give its dtype"),
        (ERROR.replace("mat1_ld", "lda"), "does not give its batch count"),
        (ERROR.replace("abcType 14", "abType 3 cType 10"), "has a dtype other than"),
        ("ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_Half_TN,tn_16_16_16", "has a dtype other than"),
        ("./rocblas-bench -f gemv -r f32_r -m 4 -n 4", "is not a matrix product (gemv)"),
        ("./bin/MIOpenDriver bnormfp16 -n 1 -c 3 -H 8 -W 8", "is not a convolution (bnormfp16)"),
        (VIDEO.replace("-c 48", "-c 47"), "sizes that make no case"),
        (VIDEO[:150], "cut short"),
    ],
    ids=lambda value: value[-20:],
)
def test_nothing_is_dropped_or_assumed_in_silence(text, note):
    assert note in read(f"{GEMM_EX}\n{text}\n")[1]


@pytest.mark.parametrize(
    ("text", "named", "instead"),
    [
        ("rocblas_sgemm,N,N,8,8,8,1,0x7f00aa,8,0x7f00bb,8", "ROCBLAS_LAYER=1", "ROCBLAS_LAYER=2"),
        ("Layer (type)   Output Shape   Param #\nstem   [2, 16, 8, 8]   448", "torchinfo", "print(model)"),
        ("│  └─Linear: 2-3   [4, 10]   5,130", "torchinfo", "print(model)"),
        ("   Linear-7   [-1, 10]   5,130", "torchsummary", "print(model)"),
        ("head (Dense)   (None, 7, 7, 10)   5130", "Keras", "print(model)"),
        ("aten::mm   9.50%   1.2ms   [[4, 8], [8, 2]]", "profiler's table", "hangbisect trace"),
        ('{"traceEvents": [{"args": {"Input Dims": [[4, 8]]}}]}', "profiler's trace", "hangbisect trace"),
        ('{\n"_class_name": "UNet",\n"block_out_channels": [32, 64]\n}', "configuration", "folder"),
        ("[ 91.5] amdgpu 0000:03:00.0: amdgpu: ring gfx timeout\n[ 92.0] [drm] 64x64", "kernel's log", "trace --"),
        ("Jan 2 10:00:01 box kernel: NVRM: Xid (PCI:0000:01:00): 79, pid=4, off the bus", "kernel's log", "fix --"),
        ("step 3\nMemory access fault by GPU node-2 on address 0x7e00", "memory fault", "hangbisect trace --"),
        ("HW Exception by GPU node-1 (Agent handle: 0x55) reason :GPU Hang", "GPU's hang", "hangbisect fix --"),
        (
            'File "a.py", line 3\nRuntimeError: HIP error: invalid device function',
            "line 2 shows an error",
            "fix --",
        ),
        ('Thread 0x7f (most recent call first):\n  File "a.py", line 3 in f', "Python stack", "trace --"),
        ("transA,transB,M,N,K,us\nN,N,64,64,64,3", "table of results", "command line"),
        (
            "CUBLAS_STATUS_INTERNAL_ERROR when calling `cublasSgemm( handle, m, n, k)`",
            "no sizes",
            "ROCBLAS_LAYER=2",
        ),
    ],
)
def test_a_format_that_is_not_read_is_refused_by_name(text, named, instead):
    cases, refusal = read(text + "\n")
    assert cases == [] and instead in refusal.partition(named)[2]


def test_an_error_beside_a_list_does_not_hide_its_shapes():
    cases, notes = read("q 8x4\nk 6x4\nRuntimeError: HIP error: invalid device function\n")
    assert len(cases) == 2 and "line 3" in notes
