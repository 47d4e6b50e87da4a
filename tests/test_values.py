"""The reference, the checker and replays under --check. Every fault here is SIMULATED."""

import ast
import math
from pathlib import Path

import pytest
from msgspec.structs import replace
from torch_forks import PLANT, in_torch, run_forked

from hangbisect import make_case
from hangbisect.codegen.kinds import script_of
from hangbisect.model.call import Call, spelled_call
from hangbisect.model.case import Change, changed
from hangbisect.ops.definitions.aten import as_aten
from hangbisect.ops.spec import ScriptContext

# The bodies of the tests that are marked with it run after these lines, in a process that has torch.
# ruff: noqa: F821
with_torch = in_torch("""
import itertools, math, torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from hangbisect.under_test.checks.reference import excerpts as cutting, expectation
from hangbisect.under_test.checks.reference.tensors import tensors_in
from hangbisect.under_test.checks.checker import Checker
aten = torch.ops.aten
torch.manual_seed(0)

def judged(func, *args, corrupt=None, **kwargs):
    expected = expectation.expect(func, args, kwargs)
    result = func(*args, **kwargs)
    if corrupt:
        corrupt(args[0] if result is None else result)
    return expected.judge(result)

class Checking(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.events, self.seen = [], set()
        self.checker = Checker(self.events.append)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.is_view and not torch.is_inference_mode_enabled() or func.namespace == "profiler":
            return func(*args, **(kwargs or {}))
        case = func, *((t.shape, t.dtype) for t in tensors_in(args))
        first_time = case not in self.seen
        self.seen.add(case)
        kwargs, where = kwargs or {}, lambda: {"op": func.__name__}
        return self.checker.run(func, args, kwargs, first_time, where, lambda: func(*args, **kwargs))

    def findings(self):
        harmless = {event["id"] for event in self.events if event["event"] == "harmless"}
        return [(e["kind"], e["op"]) for e in self.events if e["event"] == "value" and e["id"] not in harmless]

def findings(program):
    with Checking() as checking:
        program()
    return checking.findings()
""")


@with_torch
def test_pieces_are_right_where_the_op_is_and_find_a_fault_in_its_first_or_last_value():
    cutting._WHOLE, cutting._EXCERPT = 2**11, 2**10
    r, half = torch.randn, {"dtype": torch.float16}
    image, kernel, q, rows = r(3, 8, 13, 11), r(6, 8, 3, 3), r(2, 4, 40, 8), r(300, 32)
    window = [2, 1], [2, 1], [1, 2], False, [0, 0], 1
    gradient = torch.randn_like(aten.convolution(image, kernel, None, *window))
    out, total = aten._scaled_dot_product_flash_attention_for_cpu(q, q[:, :2], q[:, 2:])
    stats = aten.native_batch_norm(image, r(8), r(8), None, None, True, 0.1, 1e-5)[1:]
    row_stats = aten.native_layer_norm(rows, [32], None, None, 1e-5)[1:]
    calls = [
        (aten.add.Tensor, rows, r(32)),
        (aten.mul_.Tensor, rows.clone(), rows),
        (aten.addmm.default, r(70), rows, r(70, 32).T),
        (aten.matmul.default, r(5, 1, 30, 9), r(4, 9, 20)),
        (aten.linear.default, r(9, 40, 16, **half), r(20, 16, **half)),
        (aten._softmax.default, rows, 0, False),
        (aten.sum.dim_IntList, image, [1]),
        (aten.cumsum.default, rows, -1),
        (aten.cat.default, [rows, rows], 1),
        (aten.embedding.default, rows, torch.randint(300, (9, 11))),
        (aten.native_layer_norm.default, rows, [32], r(32), r(32), 1e-5),
        (aten.native_group_norm.default, image, r(8), r(8), 3, 8, 143, 4, 1e-5),
        (aten.native_batch_norm.default, image, r(8), r(8), r(8), r(8).abs(), True, 0.1, 1e-5),
        (aten.batch_norm.default, image, r(8), None, r(8), r(8).abs(), False, 0.1, 1e-5, False),
        (aten.convolution.default, image, kernel, r(6), *window),
        (aten.convolution.default, image, r(8, 3, 3, 3), r(3), [2, 2], [1, 1], [1, 1], True, [1, 0], 1),
        (aten.conv2d.default, image, r(8, 1, 5, 5), None, [1, 1], [7, 7], [1, 1], 8),
        (aten.reflection_pad2d.default, image, [1, 2, 3, 0]),
        (aten.upsample_nearest2d.default, image, [26, 22]),
        (aten.upsample_bilinear2d_backward.default, image, [13, 11], [3, 8, 6, 5], False),
        (aten.max_pool2d_with_indices.default, image, [2, 2]),
        (aten._scaled_dot_product_flash_attention_for_cpu.default, q, q[:, :2], q[:, 2:], 0.0, True),
        (aten.scaled_dot_product_attention.default, q, q, q, r(40, 40) > -1),
        (aten._foreach_add_.List, [r(9), rows.clone()], [r(9), rows]),
    ]
    backward = [
        (aten.convolution_backward.default, gradient, image, kernel, [6], *window, [True] * 3),
        (
            aten.native_batch_norm_backward.default,
            -image.flip(0),
            image,
            r(8),
            None,
            None,
            *stats,
            True,
            1e-5,
            [True] * 3,
        ),
        (
            aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
            -q,
            q,
            q[:, :2],
            q[:, 2:],
            out,
            total,
            0.0,
            False,
        ),
        (aten.native_layer_norm_backward.default, rows.flip(0), rows, [32], *row_stats, r(32), r(32), [True] * 3),
    ]
    for func, *args in calls + backward:
        assert judged(func, *args).kind == "right", func
        outputs = 3 if any(func is call[0] for call in backward) else 1
        for output, place in itertools.product(range(outputs), (0, -1)):

            def corrupt(result, output=output, place=place):
                tensor = tensors_in(result)[output]
                tensor[(place,) * tensor.dim()] += 30

            assert judged(func, *args, corrupt=corrupt).kind == "wrong", (func, output, place)


@with_torch
def test_ops_that_only_a_gpu_has_are_judged_by_their_first_result():
    # SIMULATED: they cannot run here, so each result is made by the CPU's op, with by-products of NaN.
    r, junk, seed = torch.randn, torch.full([2, 3, 32], math.nan), torch.zeros(2, dtype=torch.uint64)
    q, k, v, bias, x, w = r(2, 3, 9, 8), r(2, 3, 9, 8), r(2, 3, 9, 8), r(2, 1, 9, 9), r(5, 4, 3, 3), r(4)
    out, total = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)
    biased, padded = F.scaled_dot_product_attention(q, k, v, bias), F.pad(total, (0, 23), value=math.inf)
    slopes = aten._scaled_dot_product_flash_attention_for_cpu_backward(v, q, k, v, out, total, 0.0, False)
    normed, mean, invstd = aten.native_batch_norm(x, w, w, None, None, True, 0.1, 1e-5)
    norm_slopes = aten.native_batch_norm_backward(x.sin(), x, w, None, None, mean, invstd, True, 1e-5, [True] * 3)
    norm_args, attended = (x, x.sin(), w, None, None, mean, invstd, 1e-5), (v, q, k, v)
    for name, args, result in [
        ("_scaled_dot_product_flash_attention", (q, k, v), (out, junk, None, None, 9, 9, seed, seed, junk)),
        ("_scaled_dot_product_efficient_attention", (q, k, v, bias, True), (biased, junk, seed, seed)),
        ("_scaled_dot_product_cudnn_attention", (q, k, v, None, True), (out, junk, None, None, 9, 9)),
        (
            "_scaled_dot_product_flash_attention_backward",
            (*attended, out, total, None, None, 9, 9, 0.0, False, seed, seed),
            slopes,
        ),
        (
            "_scaled_dot_product_efficient_attention_backward",
            (*attended, None, out, padded, seed, seed, 0.0, [True, True, True, False]),
            (*slopes, junk),
        ),
        (
            "_scaled_dot_product_cudnn_attention_backward",
            (*attended, out, total[..., None], seed, seed, None, None, None, 9, 9, 0.0, False),
            slopes,
        ),
        ("cudnn_batch_norm", (x, w, w, w, w, True, 0.1, 1e-5), (normed, junk, junk, seed)),
        ("miopen_batch_norm", (x, w, w, w, w, True, 0.1, 1e-5), (normed, junk, junk)),
        ("cudnn_batch_norm_backward", (*norm_args, torch.empty(0, dtype=torch.uint8)), norm_slopes),
        ("miopen_batch_norm_backward", norm_args, norm_slopes),
        ("_fused_rms_norm", (x, [3], None, 1e-5), (F.rms_norm(x, [3], eps=1e-5), junk)),
        ("_softmax", (x.half(), 1, True), (x.half().float().softmax(1),)),
    ]:
        expected = expectation.expect(getattr(aten, name).default, args, {})
        expected.gpus = {torch.device("meta")}
        assert expected.judge(result).kind == "right", name
        assert expected.judge((-result[0], *result[1:])).kind == "wrong", name


@with_torch
def test_of_a_huge_tensor_only_pieces_are_copied_and_a_nan_anywhere_is_found():
    rows = torch.randn(1, 1024).expand(2**22 + 9, 1024)
    normed = F.layer_norm(rows[:1], [1024]).expand_as(rows)
    expected = expectation.expect(aten.native_layer_norm.default, (rows, [1024], None, None, 1e-5), {})
    pieces = [piece.window[0] for piece in expected._excerpts([normed], None)]
    assert (pieces[0].start, pieces[-1].stop) == (0, len(rows)) and sum(p.stop - p.start for p in pieces) < 2**12
    cutting._WHOLE, cutting._EXCERPT, expectation.MOST_COPIED = 2**11, 2**10, 2**10
    found = judged(aten.tanh.default, torch.randn(900, 500), corrupt=lambda y: y[321, 77].fill_(math.nan))
    assert found.kind == "wrong" and f"element {321 * 500 + 77} is nan" in found.message
    assert judged(aten.add_.Tensor, torch.randn(900, 500), 3).kind == "right"
    assert judged(aten.add_.Tensor, torch.randn(900, 500), 3, corrupt=lambda y: y[-1].zero_()).kind == "wrong"


@with_torch
def test_an_overflow_and_an_undefined_value_are_not_wrong():
    big = torch.full([4, 64], 40.0).half()
    found = judged(aten.mm.default, big, big.T)
    assert found == ("overflow", "its result reaches 1.02e+05, and fp16 ends at 65504", ("bf16", "fp32"))
    assert judged(aten.exp.default, torch.tensor([100.0])).fits == ("fp64",)
    assert judged(aten.linalg_vector_norm.default, torch.full([4], 1e30)).kind in ("overflow", "right")
    assert judged(aten.div.Tensor, torch.zeros(2), torch.zeros(2)).kind == "undefined"
    assert judged(aten.add.Tensor, torch.tensor([1.0, -math.inf]), 1).kind == "right"
    assert expectation.expect(aten.bernoulli_.float, (big, 0.5), {}) is None


@with_torch
def test_right_answers_that_differ_from_the_reference_are_no_alarm():
    ties = torch.tensor([[3.0, 1, 3, 3]])
    assert judged(aten.argmax.default, ties, 1, corrupt=lambda y: y.fill_(3)).kind == "right"
    assert judged(aten.argmax.default, ties, 1, corrupt=lambda y: y.fill_(1)).kind == "wrong"
    assert judged(aten.topk.default, ties, 2, corrupt=lambda y: y[1].copy_(torch.tensor([3, 2]))).kind == "right"
    ones, places = torch.ones(5000).bfloat16(), torch.zeros(5000).long()
    assert (
        judged(aten.index_add.default, ones[:1], 0, places, ones, corrupt=lambda y: y.fill_(256)).kind
        == "unchecked"
    )
    twice = aten.index_put.default, torch.zeros(2), [places[:2]], torch.tensor([5.0, 9.0])
    assert judged(*twice, corrupt=lambda y: y[0].fill_(5)).kind == "unchecked"
    hilbert = 1 / (torch.arange(9.0) + torch.arange(1.0, 10)[:, None])
    assert judged(aten.linalg_inv_ex.default, hilbert).kind == "unchecked"
    assert judged(aten.floor_divide.default, torch.arange(3000) * 0.1, torch.tensor(0.1)).kind != "wrong"
    assert judged(aten.eq.Scalar, torch.tensor([0.1]).half(), 0.1).kind != "wrong"


@with_torch
def test_a_grossly_wrong_sum_is_wrong_in_half_precision_too():
    for dtype in (torch.bfloat16, torch.float16):
        image, small, rows = (
            torch.randn(shape, dtype=dtype) for shape in ([2, 3, 48, 48], [2, 3, 24, 24], [900, 8])
        )
        places, one = torch.randint(60, [900]), torch.ones([], dtype=dtype)
        largest = aten.max_pool2d_with_indices(image, [3, 3], [2, 2], [1, 1])[1]
        for func, *args in [
            (aten.avg_pool2d_backward.default, small, image, [3, 3], [2, 2], [1, 1], False, True, None),
            (
                aten.max_pool2d_with_indices_backward.default,
                small,
                image,
                [3, 3],
                [2, 2],
                [1, 1],
                [1],
                False,
                largest,
            ),
            (aten.upsample_bilinear2d_backward.default, image, [48, 48], [2, 3, 24, 24], False),
            (aten.reflection_pad2d_backward.default, image, small, [12] * 4),
            (aten.embedding_dense_backward.default, rows, places, 60, -1, False),
            (aten.index_add.default, rows[:60], 0, places, rows),
            (aten.mse_loss_backward.default, one, rows, -rows, 1),
            (aten.div.Scalar, rows, 3000),
        ]:
            assert judged(func, *args).kind == "right", (func, dtype)
            for corrupt in (torch.Tensor.zero_, lambda y: y.copy_(y.roll(1, -1))):
                assert judged(func, *args, corrupt=corrupt).kind == "wrong", (func, dtype)


@with_torch
def test_rounded_coordinates_of_a_long_interpolation_are_no_alarm_but_a_shift_is():
    signal, image = torch.randn(1, 1, 22050), torch.randn(1, 1, 4, 9000)
    for func, *args in [
        (aten.upsample_linear1d.default, signal, [48000], False),
        (aten.upsample_linear1d_backward.default, signal, [22050], [1, 1, 48000], True),
        (aten.upsample_bicubic2d.default, image, [5, 12345], False),
    ]:
        assert judged(func, *args).kind != "wrong", func
        assert judged(func, *args, corrupt=lambda y: y.copy_(y.roll(1, -1))).kind == "wrong", func
    assert judged(aten.upsample_nearest1d.default, signal[..., :500], [500 * 41], 41.0).kind != "wrong"
    assert judged(aten.upsample_nearest1d.default, signal, [22050 * 2], corrupt=torch.Tensor.neg_).kind == "wrong"


@with_torch
def test_a_fault_in_the_cpu_kernel_of_every_dtype_is_found():
    x = torch.randn(2, 4, 6, 40)
    programs = {
        "addmm": lambda: F.linear(x, x[0, 0], torch.ones(6)),
        "native_layer_norm": lambda: F.layer_norm(x, [40]),
        "_softmax": lambda: x.softmax(-1),
        "gelu": lambda: F.gelu(x),
        "convolution": lambda: F.conv2d(x, x[:, :, :3, :3]),
    }
    for op, program in programs.items():
        assert findings(program) == []
        plant(op, lambda result, args: tensors_in(result)[0][..., -1].add_(9))
        assert findings(program) == [("wrong", f"{op}.default")]


@with_torch
def test_a_later_call_is_watched_even_in_place():
    def grows():
        x = torch.ones(8).half()
        for _ in range(9):
            x.mul_(10)
        x.softmax(0).sum().item()

    def squares():
        x = torch.full([8], 300.0).half()
        return x * x.pow(2).mean().rsqrt()

    assert findings(grows) == [("overflow", "mul_.Tensor")]
    assert findings(squares) == [("overflow", "pow.Tensor_Scalar")]
    assert findings(lambda: [(torch.zeros(3) / n).isfinite().all() for n in (2, 1, 0)]) == [
        ("undefined", "div.Tensor")
    ]
    plant("sin", lambda result, args: result.masked_fill_(args[0] == 2, math.nan))
    assert findings(lambda: [torch.full([3], float(n)).sin() for n in range(4)]) == [("wrong", "sin.default")]


@with_torch
def test_what_a_program_masks_or_never_wrote_is_no_finding():
    p, x = torch.tensor([0.0, 0.5, 0.5]), torch.randn(3, 3)
    mask = torch.full([3, 3], torch.finfo(torch.float32).min).triu(1)

    def unwritten():
        memory = torch.empty(64)
        memory.numpy()[:] = 3e38
        memory.half()
        torch.baddbmm(memory.view(1, 8, 8), torch.ones(1, 8, 2), torch.ones(1, 2, 8), beta=0)

    def used_after_all():
        logs = p.log()
        logs.nan_to_num()
        return logs.sum()

    for healthy in (
        lambda: torch.where(p > 0, p * p.log(), 0).sum(),
        lambda: [torch.where((y := p / p).isfinite(), y, 0) for _ in range(20)],
        lambda: (1 / p).masked_fill_(p == 0, 0),
        lambda: (x + mask + mask).softmax(-1),
        lambda: (x.half() + torch.full([3, 3], -1e9).triu(1).half()).softmax(-1),
        lambda: x.masked_fill(x < 9, -math.inf).softmax(-1).nan_to_num(),
        lambda: 1 / (1 + (x * 1000).exp()),
        lambda: torch.where(p > 0, p.log().long(), 0),
        unwritten,
    ):
        assert findings(healthy) == []
    assert findings(used_after_all) == [("undefined", "log.default")]


@with_torch
def test_training_is_unchanged_and_a_scalers_skipped_steps_are_harmless():
    def train(size=1.0, steps=8):
        torch.manual_seed(1)
        net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(), torch.nn.Linear(16, 4))
        optimizer = torch.optim.AdamW(net.parameters(), foreach=True)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
        for _ in range(steps):
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(net(torch.randn(4, 8) * size), torch.arange(4))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        return net[0].weight.tolist(), scaler.get_scale(), torch.rand(1).item()

    with Checking() as checking:
        checked = train()
    assert checked == train() and 2**14 < checked[1] < 2**22
    assert checking.findings() == [] and any(event["event"] == "harmless" for event in checking.events)
    assert findings(lambda: train(size=1e5, steps=3))[0] == ("overflow", "_to_copy.default")
    plant("sum.dim_IntList", lambda result, args: result.neg_())  # its first call has only NaNs to go on
    assert findings(train)[-1] == ("wrong", "sum.dim_IntList")


def tensor(*shape, stride=None, dtype="float32"):
    dense = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return {"shape": list(shape), "stride": stride or dense, "dtype": dtype, "device": "cpu"}


def replayed(case, setup=None, check=True):
    return run_forked(script_of(case, ScriptContext(setup=setup, check=check)).text)


def test_a_checked_replay_fails_only_on_wrong_values():
    case = as_aten(Call("aten.cumsum.default", args=[tensor(4, 50), 1]))
    ran = replayed(case, PLANT + "plant('cumsum', lambda result, args: result[-1].fill_(float('nan')))")
    assert ran.out.endswith("[phase] check\n") and "AssertionError: wrong values: element 150 is nan" in ran.err
    assert replayed(case).code == replayed(as_aten(Call("aten.log_.default", args=[tensor(50)]))).code == 0
    assert ast.parse(script_of(case, ScriptContext("cuda:0", check=True)).text, feature_version=(3, 8))


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_workaround_is_imported_and_its_gradients_are_checked_only_when_asked(dtype):
    Path("workaround.py").write_text("print('imported')")
    pool = as_aten(Call("aten.avg_pool2d.default", args=[tensor(2, 3, 12, 14), [3, 3], [2, 2], [1, 1]]))
    cases = {"avg_pool2d_backward": pool, "_softmax_backward_data": make_case("softmax", "9x300")}
    healthy = "import os, sys; sys.path.append(os.path.dirname(__file__))\n"
    for backward, case in cases.items():
        case = replace(changed(case, Change({}, {"dtype": dtype})), files={"workaround.py": "digest"})
        verified = replace(case, params=case.params | {"verify": True})
        fault = "lambda result, args: result.itemsize < 8 and result.copy_(result.roll(1, -1))"
        faulty = f"{healthy}{PLANT}plant('{backward}', {fault})"
        for ran in (replayed(case, faulty, check=False), replayed(verified, healthy, check=False)):
            assert ran.code == 0 and "imported" in ran.out, ran.err
        assert "wrong values: the gradient of input 1" in replayed(verified, faulty, check=False).err


def test_a_strided_replay_can_be_made_contiguous():
    view = tensor(4, 2, 6, stride=[60, 6, 1])
    case = as_aten(Call("aten.reflection_pad1d.default", args=[view, [1, 1]]))
    setup = PLANT + "plant('reflection_pad1d', lambda result, args: args[0].is_contiguous() or 1 / 0)"
    assert replayed(case, setup, check=False).code == 1
    assert replayed(changed(case, Change({}, {"layout": "contiguous"})), setup, check=False).code == 0
    assert "layout" not in as_aten(Call("aten.sin.default", args=[tensor(4, 6)])).choices


@pytest.mark.parametrize(
    ("op", "args", "dims"),
    [
        ("reflection_pad1d_backward", [tensor(70, 1, 48), tensor(70, 1, 32), [8, 8]], [70, 32]),
        ("native_group_norm", [tensor(3, 8, 5, 7), None, None, 3, 8, 35, 2, 1e-5], [3, 8, 5, 7]),
        ("upsample_bilinear2d_backward", [tensor(3, 5, 8, 12), [8, 12], [3, 5, 4, 6], False], [3, 5, 8, 12]),
        ("slice_backward", [tensor(5, 3), [5, 9], 1, 0, 3, 1], [5]),
        ("avg_pool2d_backward", [tensor(3, 5, 4, 4), tensor(3, 5, 8, 8), [2], [2], [0], False, True, None], [3, 5]),
        ("binary_cross_entropy", [tensor(9, 4), tensor(9, 4)], [9, 4]),
        ("cholesky", [tensor(3, 6, 6)], [3, 6, 6]),
    ],
)
def test_a_replay_runs_at_other_sizes_and_has_no_dim_that_cannot_move(op, args, dims):
    case = as_aten(Call(f"aten.{op}.default", args=args))
    assert list(case.dims.values()) == dims
    smaller = case.resized({dim: case.floors.get(dim, 2) for dim in case.dims})
    assert replayed(smaller).code == 0


def test_an_op_of_the_programs_own_is_spelled_with_its_namespace():
    assert spelled_call(Call("tiles.blur.default", args=[tensor(2, 3), 0.5])) == "tiles::blur(float32[2, 3], 0.5)"


@with_torch
def test_a_nan_that_is_made_from_a_mask_is_followed():
    def attend():
        return torch.zeros(2, 3).masked_fill(torch.tensor([[False], [True]]), -math.inf).softmax(-1)

    assert findings(lambda: attend().sum()) == [("undefined", "_softmax.default")]
    assert findings(lambda: attend().nan_to_num().sum()) == []
    layer, x = torch.nn.MultiheadAttention(4, 1, batch_first=True), torch.ones(1, 3, 4)
    padding, future = torch.tensor([[True, False, False]]), torch.ones(3, 3).triu(1).bool()
    assert findings(lambda: layer(x, x, x, key_padding_mask=padding, attn_mask=future)[0][~padding].sum()) == []
    logits = torch.tensor([[-math.inf, 1.0, 2.0]])
    assert judged(aten.argmax.default, logits, 1, corrupt=lambda y: y.zero_()).kind == "wrong"


@with_torch
def test_a_backward_pass_that_no_scale_fixes_is_a_finding():
    def train():
        weight, scaler = torch.zeros(2, requires_grad=True), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD([weight], 0.1)
        for _ in range(40):
            optimizer.zero_grad()
            scaler.scale((weight * weight).sum().sqrt()).backward()
            scaler.step(optimizer)
            scaler.update()

    assert findings(train)[0] == ("undefined", "div.Tensor")


@with_torch
def test_attentions_gradients_are_checked_at_any_length():
    # Whole heads of this length are past what an excerpt may cost.
    q, k, v, grad = (torch.randn(1, 1, 1500, 64) for _ in range(4))
    out, total = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True)
    call = aten._scaled_dot_product_flash_attention_for_cpu_backward.default, grad, q, k, v, out, total, 0.0, True
    assert judged(*call).kind == "right"
    for output in range(3):
        assert judged(*call, corrupt=lambda result, n=output: result[n][..., -1, :].add_(1)).kind == "wrong"


@with_torch
def test_a_nan_in_attention_is_wrong_even_where_rounding_could_move_the_values_far():
    # SIMULATED: the result of cuDNN's op is made by the CPU's.
    q, k, v, grad = (torch.randn(1, 2, 48, 16, dtype=torch.bfloat16) for _ in range(4))
    q[..., 0], k[..., 0] = 6, -90
    seed, mask = torch.zeros(1, dtype=torch.int64), torch.full([1, 1, 48, 48], -math.inf, dtype=q.dtype).triu(1)
    out, total = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)
    right = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, q, k, v, out, total, 0.0, False, attn_mask=mask
    )
    args = grad, q, k, v, out, total[..., None], seed, seed, mask, None, None, 48, 48, 0.0, False
    expected = expectation.expect(aten._scaled_dot_product_cudnn_attention_backward.default, args, {})
    expected.gpus = {torch.device("meta")}
    assert expected.judge(right).kind == "right"
    right[0][0, 1, 5:] = math.nan
    assert expected.judge(right).kind == "wrong"


@with_torch
def test_fused_steps_of_every_kind_are_right():
    o = torch.optim
    optimizers = [
        lambda p: o.SGD(p, 0.1, 0.9, dampening=0.2, weight_decay=0.1, maximize=True, fused=True),
        lambda p: o.SGD(p, 0.1, 0.9, nesterov=True, fused=True),
        lambda p: o.Adam(p, torch.tensor(1e-5), (0.9, 0.99999), weight_decay=0.1, amsgrad=True, fused=True),
        lambda p: o.AdamW(p, 0.01, maximize=True, fused=True),
        lambda p: o.Adagrad(p, 0.1, lr_decay=0.3, weight_decay=0.1, fused=True),
    ]

    class Judging(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "_fused_" not in func.name():
                return func(*args, **kwargs or {})
            kinds.append(judged(func, *args, **kwargs).kind)
            return None

    for make, dtype in itertools.product(optimizers, (torch.float32, torch.bfloat16)):
        params, kinds = [torch.randn(shape, dtype=dtype) for shape in ([50, 9], [3])], []
        optimizer = make(params)
        if isinstance(optimizer, o.SGD) and dtype is torch.bfloat16:
            continue  # which some torches really get wrong on a CPU
        for found_inf in (0.0, 1.0, 0.0):
            optimizer.grad_scale, optimizer.found_inf = torch.tensor(512.0), torch.tensor(found_inf)
            for param in params:
                param.grad = torch.randn_like(param) * (math.inf if found_inf else 512)
            with Judging():
                optimizer.step()
        assert kinds == ["right"] * 3, (optimizer, dtype, kinds)


@with_torch
def test_a_fused_step_that_is_not_taken_or_leaves_its_momentum_unwritten_is_wrong():
    param, grad = torch.randn(99), torch.randn(99)
    before = param.clone()
    options = {"weight_decay": 0.0, "momentum": 0.9, "lr": 1e-4, "dampening": 0.0, "nesterov": False}
    options.update(maximize=False, is_first_step=True)
    step = aten._fused_sgd_.default, [param], [grad], [torch.full([99], math.nan)]
    assert judged(*step, **options, corrupt=lambda params: params[0].copy_(before)).kind == "wrong"
    momentum = torch.zeros(99)
    step = aten._fused_sgd_.default, [param], [grad * math.inf], [momentum]
    assert judged(*step, **options, found_inf=torch.tensor(1.0)).kind == "right"
    found = judged(*step, **options, found_inf=torch.tensor(1.0), corrupt=lambda _: momentum.fill_(7))
    assert found.kind == "wrong" and "a skipped first step" in found.message


@with_torch
def test_a_factory_is_checked_to_its_end_however_long_it_is():
    n = 2**24 + 5
    for func, args, dtype in [
        (aten.arange.start_step, (2**40, 2**40 + 3 * n, 3), torch.int64),
        (aten.arange.default, (n,), torch.float32),
        (aten.linspace.default, (-1, 1, n), torch.float32),
        (aten.full.default, ([3, n], 2), torch.int8),
        (aten.eye.default, (5000,), torch.float16),
    ]:
        assert judged(func, *args, dtype=dtype).kind == "right", func
        assert judged(func, *args, dtype=dtype, corrupt=lambda t: t.view(-1)[-1:].zero_()).kind == "wrong", func


@with_torch
def test_only_a_nan_that_is_the_ops_true_result_is_the_programs_mistake():
    from hangbisect.diagnosis.failure import Failure

    def is_a_mistake(program):
        with Checking() as checking:
            program()
        (first, *_) = (event for event in checking.events if event["event"] == "value")
        return Failure("nan", first["words"], None).is_programs_mistake

    zeros = torch.zeros(3)
    assert is_a_mistake(lambda: zeros / zeros)
    library = torch.library.Library("mine", "DEF")
    library.define("scale(Tensor x) -> Tensor")
    library.impl("scale", lambda x: torch.full_like(x, math.nan), "CPU")
    assert not is_a_mistake(lambda: torch.ops.mine.scale(zeros))
