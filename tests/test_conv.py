"""Convolutions of every kind, and which recorded ops are ours. One process runs all that needs torch."""

import hashlib
import itertools
import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from harness import DATA, render, write

from hangbisect import UsageError, make_case
from hangbisect.codegen.kinds import describe
from hangbisect.model.call import Call
from hangbisect.model.case import sequence
from hangbisect.model.settings import Entry
from hangbisect.ops import catalogue
from hangbisect.ops.spec import ScriptContext
from hangbisect.readers import toml_list
from hangbisect.readers.load import load

WINDOWS = (
    {"dtype": "fp16", "backward": True},
    {"kernel": 1, "stride": 3, "padding": 0, "bias": False, "dtype": "bf16"},
    {
        "kernel": 4,
        "stride": 2,
        "padding": 3,
        "dilation": 2,
        "groups": 2,
        "out_channels": 6,
        "layout": "channels-last",
    },
)
CASES = [
    *(
        make_case("conv", shape, transposed=transposed, **window)
        for shape, transposed, window in itertools.product(
            ("2x4x19", "2x4x9x7", "2x4x5x7x6"), (False, True), WINDOWS
        )
    ),
    make_case("conv", "1x3x4x5x6", kernel="3x1x2", stride="2x1x3", padding="2x0x1", dilation="1x1x2"),
    make_case("conv", "1x3x4x5", kernel="3x2", stride="2x3", output_padding="1x2", transposed=True),
]
# A call in torch, and the case that it is, if it is one of ours.
CALLS = {
    "F.conv1d(t(2, 4, 9), t(4, 2, 3), t(4), 2, groups=2)": "conv 2x4x9 fp32 stride=2 padding=0 groups=2",
    "F.conv3d(t(1, 2, 4, 5, 6), t(2, 2, 3, 3, 3), padding=1)": "conv 1x2x4x5x6 fp32 bias=off",
    "F.conv_transpose2d(t(1, 4, 5, 5), t(4, 3, 3, 3), t(6), 2, 1, 1, 2)": "conv 1x4x5x5 fp32 out_channels=6 "
    "stride=2x2 output_padding=1x1 groups=2 transposed=on",
    "F.conv2d(t(1, 5, 5, 2).permute(0, 3, 1, 2), t(2, 2, 3, 3), t(2), 1, 1)": "conv 1x2x5x5 fp32 "
    "layout=channels-last",
    "F.conv2d(t(1, 2, 9, 9)[..., :5], t(2, 2, 3, 3))": None,
    "F.linear(t(5, 4), t(3, 4), t(3))": "linear 3x4 fp32 tokens=5",
    "F.linear(t(5, 8)[:, :4], t(3, 4), t(3))": None,
    "torch.addmm(t(3), t(5, 4), t(4, 3), beta=2)": None,
    "torch.addmm(t(5, 3), t(5, 4), t(4, 3))": None,
    "torch.bmm(t(2, 4, 5).mT, t(2, 4, 3))": "matmul 2x5x3x4 fp32 layout=transposed-first",
    "torch.bmm(t(2, 5, 4), t(1, 4, 3).expand(2, 4, 3))": None,
    "t(4, 3).T.softmax(-1)": "softmax 3x4 fp32 layout=transposed",
    "t(4, 3).softmax(0)": None,
    "attend(*[t(1, 5, 2, 8).transpose(1, 2)] * 3, scale=8**-0.5)": "attention 1x2x5x8 fp32 layout=transposed",
    "attend(*[t(1, 2, 5, 8)] * 3, scale=1.0)": None,
    "attend(*[t(1, 2, 5, 8)] * 3, attn_mask=t(5, 5))": None,
    "attend(*t(1, 2, 5, 24).chunk(3, -1))": None,
}
BACKWARD = "F.conv1d(t(1, 2, 9).requires_grad_(), t(2, 2, 3), None, 1, 1).sum().backward()"
MODEL = """nn.Sequential(
    nn.Conv1d(4, 6, 5, padding="same", dilation=2), nn.LSTM(80, 512), nn.Embedding(30, 7),
    nn.ZeroPad2d((1, 2, 1, 2)), nn.ModuleList(nn.Linear(7, 9, bias=False) for _ in range(3)),
    nn.Bilinear(3, 4, 5), nn.MaxPool2d(3, 2),
    nn.utils.parametrizations.weight_norm(nn.ConvTranspose2d(8, 4, 4, 2, 1, 1, groups=2, bias=False)),
    nn.Conv3d(2, 3, (3, 1, 1), padding=1, padding_mode="reflect"), nn.ParameterList([t(3, 4)]))"""
DRIVER = """
import contextlib, io, json, sys, torch
from torch import nn, randn as t
from torch.nn import functional as F
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.utils._python_dispatch import TorchDispatchMode

def encoded(value):
    if isinstance(value, torch.Tensor):
        return {"shape": value.shape, "stride": value.stride(), "dtype": str(value.dtype)[6:], "device": "cpu"}
    return str(value)

class Record(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(word in str(func) for word in ("conv", "mm", "linear", "softmax", "attention")):
            self.last = {"op": str(func), "args": args, "kwargs": kwargs or {}}
        return func(*args, **(kwargs or {}))

def recorded(call, inference):
    with torch.inference_mode(inference), Record() as record:
        eval(call)
    return record.last

def raised(script):
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            exec(script, {})
    except Exception as error:
        return repr(error)

asked = json.load(sys.stdin)
print(json.dumps({
    "raised": {name: list(map(raised, scripts)) for name, scripts in asked["scripts"].items()},
    "calls": {call: [recorded(call, mode) for mode in (False, True)] for call in asked["calls"]},
    "backward": recorded(asked["backward"], False),
    "model": str(eval(asked["model"])),
}, default=encoded))
"""


@pytest.fixture(scope="module")
def from_torch():
    follow_up = '    print("[phase] follow-up"'
    checked = [render(case, ScriptContext(check=True)) for case in CASES]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hangbisect.codegen.value_check._BLOCK_VALUES", 40)
        in_blocks = [render(case, ScriptContext(check=True)) for case in CASES]
    corrupted = [script.replace(follow_up, f"    y.data[(-1,) * y.dim()] += 9\n{follow_up}") for script in checked]
    scripts = {"sound": checked + in_blocks, "corrupted": corrupted}
    asked = {"scripts": scripts, "calls": list(CALLS), "backward": BACKWARD, "model": MODEL}
    return json.loads(subprocess.check_output([sys.executable, "-c", DRIVER], input=json.dumps(asked), text=True))


def known(record):
    case = catalogue.recognised_case(msgspec.convert(record, Call))
    return case and describe(case).replace(" backend=flash", "")


def test_each_kind_runs_and_agrees_with_its_reference_whole_and_in_blocks(from_torch):
    assert from_torch["raised"]["sound"] == [None] * 2 * len(CASES)


def test_the_check_sees_one_wrong_value(from_torch):
    assert all("wrong values" in (error or "") for error in from_torch["raised"]["corrupted"])


def test_a_recorded_op_is_ours_only_where_it_is_the_same(from_torch):
    found = {call: [known(record) for record in records] for call, records in from_torch["calls"].items()}
    assert found == {call: [case, case] for call, case in CALLS.items()}
    assert known(from_torch["backward"]) == "conv 1x2x9 fp32 bias=off backward=on"


def test_a_recorded_copy_is_ours_only_if_it_moves_plain_bytes():
    def tensor(device, shape=(4, 8), stride=(8, 1), dtype="float16"):
        return {"shape": list(shape), "stride": list(stride), "dtype": dtype, "device": device}

    def copy(*args):
        return known({"op": "aten.copy_.default", "args": [tensor("cuda:0"), *args]})

    def to(device, **others):
        kwargs = {"device": {"device": device}, "layout": {"torch": "strided"}, **others}
        return known({"op": "aten._to_copy.default", "args": [tensor("cuda:0")], "kwargs": kwargs})

    assert (copy(tensor("cpu")), to("cpu")) == ("memcpy 64 fp16", "memcpy 64 fp16 direction=d2h")
    sources = (tensor("cpu", stride=(16, 1)), tensor("cpu", (8,), (1,)), tensor("cpu", dtype="float32"))
    others = [*map(copy, sources), copy(tensor("cpu"), True), to("meta"), to("cpu", non_blocking=True)]
    assert others == [None] * 6


def test_a_module_as_torch_prints_it(from_torch):
    shapes = load(str(write("model.txt", from_torch["model"])), {})
    assert [(entry.name, describe(entry.case)) for entry in shapes.entries] == [
        ("0", "conv 1x4x1024 fp32 out_channels=6 kernel=5 padding=4 dilation=2"),
        ("4.0-2", "linear 9x7 fp32 bias=off"),
        (
            "7",
            "conv 1x8x64x64 fp32 out_channels=4 bias=off kernel=4x4 stride=2x2 "
            "output_padding=1x1 groups=2 transposed=on",
        ),
        ("8", "conv 1x2x8x32x32 fp32 out_channels=3 kernel=3x1x1"),
    ]
    notes = " ".join(shapes.skip_notes())
    assert "LSTM, Embedding, ZeroPad2d" in notes and "padding_mode reflect, which is dropped" in notes


def test_a_plain_2d_convolution_keeps_its_case_and_its_script():
    case = make_case("conv", "1x4x20x9", kernel="5x1", stride=2, padding=1, dilation=2, groups=2, transposed=False)
    assert case.params == {"kernel": "5x1", "stride": "2x2", "dilation": "2x2", "groups": 2}
    body = catalogue.OPS["conv"].body(case, ScriptContext(check=True))
    lines = "\n".join([*body.alloc, *body.stages["op"], *body.reference.want])
    assert hashlib.sha256(lines.encode()).hexdigest()[:16] == "a447ad58128bbaf9"


def test_cases_go_through_a_list_and_come_back():
    Path("a.toml").write_text(toml_list.render([Entry("", case) for case in CASES], ""))
    assert [entry.case for entry in load("a.toml", {}).entries] == CASES
    assert [describe(e.case) for e in load(str(DATA / "list-version-1-convolutions.toml"), {}).entries] == [
        "conv 1x4x50 fp32 kernel=8 stride=4 padding=2 output_padding=3 transposed=on",
        "conv 1x4x5x6x7 fp32 kernel=3x1x1 padding=1x0x0",
    ]


def test_the_floors_are_the_least_sizes_that_make_a_case():
    for case in CASES:
        floors = catalogue.floors(case)
        least = case.resized({dim: floors.get(dim, 1) for dim in case.dims})
        assert not catalogue.objection(least)
        assert all(catalogue.objection(least.resized({dim: size - 1})) for dim, size in floors.items())
    assert catalogue.floors(sequence([CASES[0], make_case("conv", "1x1x9", padding=0)])) == {"2.length": 3}


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ("1x2x3x4x5", {"kernel": "3x3"}, "kernel: it has 2 sizes.*3D"),
        ("1x2x9", {"output_padding": 1}, "only a transposed"),
        ("1x2x9", {"output_padding": 1, "transposed": True}, "less than the stride"),
        ("1x2x1", {"padding": 2, "transposed": True}, "leaves no result"),
        ("1x2x9", {"transposed": "maybe"}, "transposed"),
        ("2x9", {}, "NxCxL"),
    ],
)
def test_what_is_no_convolution(shape, options, cause):
    with pytest.raises(UsageError, match=cause):
        make_case("conv", shape, **options)
