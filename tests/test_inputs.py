"""Lists as people have them."""

import json
import struct
import textwrap
from pathlib import Path

import pytest
from harness import as_json, hangbisect, render, write

from hangbisect import UsageError
from hangbisect.codegen.kinds import describe
from hangbisect.ops.spec import ScriptContext
from hangbisect.readers import text_file
from hangbisect.readers.load import load
from hangbisect.readers.shipped import shipped

ROCBLAS = (
    "./rocblas-bench -f gemm_ex --transposeA T --transposeB N -m 2048 -n 8 -k 512 --alpha 1 --a_type f16_r "
    "--lda 512 --b_type f16_r --ldb 512 --beta 0 --c_type f16_r --ldc 2048 --compute_type f32_r --algo 0"
)
HIPBLASLT = (
    "hipblaslt-bench --api_method c -m 2048 -n 8 -k 512 --lda 512 --alpha -1.000000 --transA T --transB N "
    "--batch_count 1 --bias_vector --bias_source d --a_type bf16_r --b_type bf16_r --compute_type f32_r"
)
MIOPEN = (
    "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convfp16 -n 1 -c 16 -H 64 -W 48 -k 32 "
    "-y 3 -x 3 -p 1 -q 1 -u 2 -v 2 -l 1 -j 1 -m conv -g 1 -F 2 -t 1"
)
PRINTED = """\
Net(
  (blocks): ModuleList(
    (0-11): 12 x Block(
      (c_attn): Conv1D(nf=96, nx=32)
      (pool): AdaptiveAvgPool2d(output_size=(7, 7))
    )
  )
  (down): CausalConv3d(16, 24, kernel_size=(3, 3, 3), stride=(1, 2, 2))
  (head): ParametrizedLinear(
    in_features=32, out_features=10, bias=False
    (parametrizations): ModuleDict()
  )
)
"""
LIST = 'version = 1\n[[case]]\nop = "linear"\nshape = "8x4"\n'


def cases(name, content, **overrides):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [describe(entry.case) for entry in load(name, overrides).entries]


def safetensors(header):
    data = json.dumps(header).encode()
    return struct.pack("<Q", len(data)) + data


def gguf(*tensors, true_shape=()):
    def string(value):
        return struct.pack("<Q", len(value)) + value

    tokens = string(b"tokens") + struct.pack("<IIQ", 9, 8, 2) + string(b"a") + string(b"bc")
    sizes = struct.pack(f"<IIQ{len(true_shape)}i", 9, 5, len(true_shape), *true_shape)
    metadata = [tokens, *([string(b"comfy.gguf.orig_shape.w") + sizes] if true_shape else [])]
    infos = (string(n) + struct.pack(f"<I{len(d)}QIQ", len(d), *d, kind, 0) for n, d, kind in tensors)
    return b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata)) + b"".join([*metadata, *infos])


@pytest.mark.parametrize(
    "line",
    [
        "3840x2560",
        "3840 × 2560  # the big one",
        "3840,2560",
        "(3840, 2560),",
        "    ('to_q', (3840, 2560)),",
        '("layers.0.w1", 3840, 2560),',
        "layers.0.attn.qkv.weight torch.Size([3840, 2560])",
        "blocks[3].fc1.weight: [3840, 2560]",
        "fc1\t3840\t2560",
        "conv1x1 3840X2560",
        "| 3 | QKV projection | 3840x2560 | 9,830,400 |",
        '"qkv","3840","2560"',
        "Layer: fc.weight | Size: torch.Size([3840, 2560]) | Values: tensor([[0.1, 0.2]])",
        "{'a': torch.Size([3840, 2560]), 'b': torch.Size([3840])}",
        "SHAPES = [(3840, 2560), (3840, 2560)]",
        "10:11:12 INFO fc.weight torch.Size([3840, 2560])",
        "  (fc): Linear(in_features=2560, out_features=3840, bias=True)",
    ],
)
def test_a_weight_shape_in_any_spelling(line):
    assert cases("list.txt", f"\ufeff# weights\r\n\r\n{line}\r\nbias torch.Size([3840])\r\n") == [
        "linear 3840x2560 fp32"
    ]


def test_names_are_kept_and_what_is_left_out_is_counted():
    write("list.txt", "name shape\nup.weight (8, 4)\nup.bias (8,)\nagain (8, 4)\nstem.weight (6, 3, 7, 7)")
    ran = as_json("scan", "list.txt", "--list", "--dtype", "half", "--tokens", 7)
    assert [case["name"] for case in ran.json["cases"]] == ["up.weight", "stem.weight"]
    assert ran.json["cases"][0]["case"]["dims"] == {"batch": 1, "tokens": 7, "out": 8, "in": 4}
    assert {case["case"]["choices"]["dtype"] for case in ran.json["cases"]} == {"fp16"}
    assert ran.err.count("Skipped 1 line") == 3 and not Path("hangbisect-runs").exists()


@pytest.mark.parametrize(
    "line",
    [
        "RuntimeError: mat1 and mat2 shapes cannot be multiplied (4x512 and 256x10)",
        "input shape: (8, 512)",
        "hidden_states torch.Size([8, 512])",
        "Total params: 11,689",
        "x = torch.randn(8, 512)",
        "self.fc = nn.Linear(512, 10)",
        "LSTM(80, 512)",
        "tensor([1, 2])",
        "Epoch 1, 200",
        "stream 0x7f12a0003400",
        "norm.gamma torch.Size([96, 1, 1, 1])",
        "ids torch.Size([1, 512]) torch.int64",
        "(0): DeformConv2d(3, 5, kernel_size=(3, 3), stride=(1, 1))",
        "(0): Conv2d(3, 5, kernel_size=(3, 3), stride=(1, 1), padd",
    ],
)
def test_sizes_that_are_no_weights_are_counted_and_make_no_case(line):
    assert cases("list.txt", f"8x4\n{line}\n") == ["linear 8x4 fp32"]
    assert sum(count for count, _ in load("list.txt", {}).skipped.values()) == 1


def test_in_a_programs_output_only_named_weights_count():
    output = "Using 2 GPUs\nseed 7\nGenerating 512x512\nfc.weight (8, 4)\nDone in 3 s\n"
    assert cases("out.txt", output) == ["linear 8x4 fp32"]


def test_weights_of_convolutions_in_one_and_three_dims():
    assert cases("list.txt", "a.weight (6, 4, 5)\nb.weight (6, 4, 3, 1, 1)\nexperts.weight (8, 64, 128)") == [
        "conv 1x4x1024 fp32 out_channels=6 kernel=5 padding=2",
        "conv 1x4x8x32x32 fp32 out_channels=6 kernel=3x1x1 padding=1x0x0",
    ]
    assert "gives no stride" in load("list.txt", {}).skip_notes()[-1]


@pytest.mark.parametrize(
    "pasted",
    [
        str,
        lambda text: " ".join(text.split()),
        lambda text: textwrap.indent(text, "[rank0]: "),
        lambda text: "\n".join(line[at : at + 33] for line in text.splitlines() for at in range(0, len(line), 33)),
        lambda text: text + "features torch.Size([8, 512])",
    ],
)
def test_a_printed_module_however_it_is_pasted(pasted):
    assert cases("model.txt", pasted(PRINTED)) == [
        "linear 96x32 fp32 layout=transposed",
        "conv 1x16x8x32x32 fp32 out_channels=24 stride=1x2x2 padding=0x0x0",
        "linear 10x32 fp32 bias=off",
    ]


def test_logs_are_read_with_their_dims_swapped_back():
    batched = "./rocblas-bench -f gemm_strided_batched -r f32_r --transposeA N --transposeB N"
    batched += " -m 5 -n 6 -k 7 --batch_count 3"
    lines = ["loading (3, 4", ROCBLAS, f"50%|#####| {ROCBLAS}", HIPBLASLT, MIOPEN, batched, ROCBLAS[:60]]
    assert cases("run.log", "\n".join(lines).encode() + b"\n\xff\xfe") == [
        "linear 2048x512 fp16 tokens=8 bias=off",
        "linear 2048x512 bf16 tokens=8",
        "conv 1x16x64x48 fp16 out_channels=32 bias=off backward=on stride=2x2",
        "matmul 3x6x5x7 fp32",
    ]
    assert sorted(count for count, _ in load("run.log", {}).skipped.values()) == [1, 1, 2]


def test_model_headers():
    header = {
        "__metadata__": {"format": "pt"},
        "w": {"dtype": "BF16", "shape": [2048, 512], "data_offsets": [0, 2**21]},
        "ids": {"dtype": "I64", "shape": [1, 512], "data_offsets": [0, 0]},
    }
    assert cases("m.safetensors", safetensors(header)) == ["linear 2048x512 bf16"]
    assert cases("m.gguf", gguf((b"w", [512, 2048], 12), (b"norm", [512], 0))) == ["linear 2048x512 fp16"]
    assert cases("m.gguf", gguf((b"w", [256, 25], 12), true_shape=(20, 320))) == ["linear 20x320 fp16"]


def test_a_pipelines_folder_with_shards():
    files = {
        "unet/m-00001-of-00003": [8, 4],
        "unet/m-00003-of-00003": [4, 8],
        "vae/m": [2, 3, 3, 3],
        ".git/m": [9, 9],
    }
    for name, shape in files.items():
        write(f"pipe/{name}.safetensors", "").write_bytes(safetensors({"w": {"dtype": "F16", "shape": shape}}))
    write("pipe/text_encoder/pytorch_model.bin", "")
    shapes = load("pipe", {})
    assert [(entry.name, describe(entry.case)) for entry in shapes.entries] == [
        ("unet/w", "linear 8x4 fp16"),
        ("unet/w", "linear 4x8 fp16"),
        ("vae/w", "conv 1x3x64x64 fp16 out_channels=2"),
    ]
    assert shapes.skip_notes()[-2:] == [
        "Not read, being in another format: text_encoder/pytorch_model.bin.",
        "Missing shards: unet/m-00002-of-00003.safetensors.",
    ]
    assert load(str(write("pipe/model_index.json", "{}")), {}).entries == shapes.entries
    write("pipe/vae/m.safetensors", "a pointer, and not the weights")
    with pytest.raises(UsageError, match=r"pipe: vae/m\.safetensors: .*LFS"):
        load("pipe", {})
    with pytest.raises(UsageError, match="no weights that can be read"):
        load("pipe/text_encoder", {})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "# nothing\n", "no case"),
        ("a.txt", "8x4\n3840x\n", "line 2"),
        ("a.txt", "8x4\n8x0\n", "line 2"),
        ("a.txt", "8x4\nw (8, 4\n", "line 2"),
        ("a.txt", "4 096 x 1 024", "line 1.*space"),
        ("a.txt", "8x4".encode("utf-16-be"), "UTF-8"),
        ("a.txt", "8x4\nup 16×4".encode("cp1252"), "line 2.*Windows-1252"),
        ("a.csv", "name;out;in\nup;1 024;256", "line 2.*plain digits"),
        ("a.csv", "name,out,in\nup,1.024E+03,256", "line 2.*plain digits"),
        ("a.csv", "name,in,out\nup,256,1024", "line 1.*swap"),
        ("a.ckpt", "PK", "not read: give a .safetensors"),
        ("a.gguf", gguf((b"w", [256, 25], 12), true_shape=(20, 321)), "cannot hold"),
        ("a.txt", "8" * 2**17, "limit"),
        ("a.toml", LIST.replace("version = 1", ""), "no version"),
        ("a.toml", LIST.replace("= 1", "= 2"), "version 2"),
        ("a.toml", LIST + "tokns = 3", "case 1.*tokns"),
        ("a.toml", LIST + "tokens = 0", "case 1.*tokens"),
        ("a.toml", LIST + "shape\n", "line 5"),
        ("a.toml", LIST.replace("8x4", "8x4); import os; (1"), "shape"),
        ("a.toml", LIST + '[env]\nLD_PRELOAD = "x.so"', "not a catalogued flag"),
        ("a.toml", LIST + '[env]\nHSA_XNACK = "\'; x"', "not a value"),
        ("a.toml", 'version = 1\n[[case]]\nop = "aten"\ntarget = "sin.default(); x"', "not an aten op"),
        ("a.toml", 'version = 1\n[[case]]\nop = "aten"\ntarget = "from_file.default"', "not an aten op"),
        ("a.toml", 'version = 1\n[[case]]\nop = "aten"\ntarget = "sin.out"\nkwargs = {"a=1)#" = 1}', "argument"),
        ("a.safetensors", "version https://git-lfs.example/spec/v1\n", "LFS"),
        ("a.safetensors", safetensors({"w": {"dtype": "F16", "shape": "big"}}), "tensor 'w'"),
        ("a.gguf", gguf((b"w", [4, 8], 0))[:-9], "cut short"),
    ],
    ids=lambda value: ascii(value)[-24:],
)
def test_a_broken_file_is_refused_with_the_place_and_the_cause(name, content, cause):
    with pytest.raises(UsageError, match=f"{name}.*{cause}"):
        cases(name, content)


def test_a_file_past_the_limit_is_refused_unread():
    with open("huge.log", "wb") as file:
        file.truncate(text_file.LARGEST_FILE + 1)
    assert "over the limit" in hangbisect("scan", "huge.log").err


def test_a_name_never_becomes_code_or_drives_the_terminal():
    write("a.toml", LIST + r'''name = "\"\"\"\nopen('owned', 'w')\u001b[2J"''')
    (entry,) = load("a.toml", {}).entries
    assert "owned" in entry.name and entry.name.isprintable() and "owned" not in render(entry.case, ScriptContext())


@pytest.mark.parametrize("name", shipped())
def test_no_shipped_list_forces_a_flag(name):
    entries = load(name, {"warmup": 2}).entries
    assert entries and not any(entry.case.env for entry in entries)
    assert {part.params["warmup"] for entry in entries for part in entry.case.parts} == {2}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("q.weight [4,096, 1,024]", "a comma within a number"),
        ('{"hidden_size":768,"patch":[2,2]}', "has no case"),
        ("channel_mult: [1, 2, 4, 4]", "has no case"),
        ("llama_model_loader: - tensor 0: output.weight q4_K [ 4096, 32000, 1, 1 ]", "give the .gguf file"),
    ],
)
def test_sizes_that_only_look_like_a_weights_make_no_case(line, cause):
    with pytest.raises(UsageError, match=cause):
        cases("list.txt", line + "\n")
