"""Reads linear and convolution layers from the output of `print(model)`."""

import re
from collections.abc import Mapping

from hangbisect.ops.definitions.conv.window import Window
from hangbisect.readers.reader_types import Ending, Passage, Reading, Skipped, Wanted, dropped
from hangbisect.readers.weights import conv_input

_FIRST_ARGUMENTS = r"\b(?:\d+, \d+, kernel_size|in(?:put)?_features|nf)="
START = re.compile(
    r"\([\w.-]+\): +(?:\d+ x )?(?!torch\.Size)(?=[A-Za-z_])"  # a child, under its name
    rf"|(?<![\w.])(?<!\): )(?<!\d x )[\w.]+\((?={_FIRST_ARGUMENTS})"
    r"|^\s*(?!Size\()[A-Z]\w*\((?![\[{(]\s*[\[{('\"]|\[)"  # the module itself
)
_LAYER = re.compile(r"\s*(?:\((?P<name>[\w.-]+)\): +(?:\d+ x )?)?(?P<kind>[\w.]*)(?P<rest>.*)", re.DOTALL)
_ARGUMENTS = re.compile(r"\((?P<arguments>(?:[^()]|\([^()]*\))*)(?P<closed>\))?")
_KEYWORD = re.compile(r"(?:^|,)(\w+)=(\([^()]*\)|[^,]*)")
_CHANNELS = re.compile(r"(\d+),(\d+),kernel_size=")
_TRANSPOSED = re.compile(r"transpose|convtr|deconv", re.IGNORECASE)
# These print as a convolution does, and compute something else.
_NO_CONVOLUTION = re.compile(r"deform|sparse|subm|pool|local", re.IGNORECASE)
_OTHER_LAYER = "is not a linear or a convolution"
_DEEPEST_NAME = 16


class Paths:
    """Works out each layer's dotted name from the indentation of the lines so far."""

    def __init__(self) -> None:
        self.open: list[tuple[int, str]] = []

    def of(self, text: str, column: int) -> str:
        if not text.startswith("("):
            return ""
        outer = [(indent, name) for indent, name in self.open[-_DEEPEST_NAME:] if indent < column]
        self.open = [*outer, (column, text[1 : text.index(")")])]
        return ".".join(name for _, name in self.open)


def joined(text: str, line: str) -> str | None:
    """Join the next line to a printed layer if it continues it, or return None.

    A terminal may wrap a layer anywhere, and one that has children has its arguments on a line of their own.
    """
    if "(" not in text[1:]:
        return text + line if line[0].isalnum() or line[0] == "(" else None
    if text.endswith("(") and (arguments := re.search(_FIRST_ARGUMENTS, line)):
        line = line[arguments.start() :]  # a launcher may have prefixed each line
    return f"{text}\n{line}" if text.count("(") > text.count(")") else None


def read_layer(passage: Passage) -> Reading:
    layer = _LAYER.fullmatch(passage.text)
    assert layer
    kind, rest = layer["kind"].rpartition(".")[2][:60], layer["rest"]
    call = _ARGUMENTS.match("".join(rest.split()))
    arguments = call["arguments"] if call else ""
    keywords = dict(_KEYWORD.findall(arguments))
    channels = _CHANNELS.match(arguments)
    is_conv = channels and not _NO_CONVOLUTION.search(kind) and (layer["name"] or "conv" in kind.lower())
    is_linear = keywords.keys() & {"in_features", "input_features", "nx"}
    if not call or not (is_conv or is_linear):
        return Skipped(_OTHER_LAYER, kind)
    has_children = rest[1:2].isspace() and passage.ending is not Ending.CUT
    try:
        if call["closed"] or has_children:
            return _conv(kind, int(channels[1]), int(channels[2]), keywords) if channels else _linear(keywords)
    except (KeyError, ValueError):
        pass
    return Skipped("is a layer that is cut short, or not printed as torch's are", kind)


def _has_bias(keywords: dict[str, str]) -> bool:
    return {"True": True, "False": False}[keywords.pop("bias", "True")]


def _linear(keywords: dict[str, str]) -> Wanted:
    # GPT-2's Conv1D is a linear whose weight is stored the other way round.
    layout = "transposed" if "nx" in keywords else "contiguous"
    sizes = (("out_features", "output_features", "nf"), ("in_features", "input_features", "nx"))
    shape = tuple(int(keywords.pop(next((n for n in names if n in keywords), ""))) for names in sizes)
    options = {"dtype": None, "bias": _has_bias(keywords), "layout": layout}
    return Wanted("linear", shape, options, remarks=dropped(keywords))


def _conv(kind: str, channels: int, out: int, keywords: dict[str, str]) -> Wanted:
    kernel = _sizes(keywords.pop("kernel_size"))
    if len(kernel) == 1 and (named := re.search(r"([23])d$", kind, re.IGNORECASE)):
        kernel *= int(named[1])  # source code may give one size for all sides
    sides = len(kernel)
    dilation = _sizes(keywords.pop("dilation", "1"), sides)
    reaches = [Window(size, dilation=step).reach for size, step in zip(kernel, dilation, strict=True)]
    remarks: Mapping[str, str] = {}
    padding = keywords.pop("padding", "0").strip("'\"").replace("valid", "0")
    if padding == "same":
        padding = "x".join(str((reach - 1) // 2) for reach in reaches)
        if any(reach % 2 == 0 for reach in reaches):
            remarks = {"same": "pads one end more than the other, and runs with the lesser padding at both"}
    transposed = bool(_TRANSPOSED.search(kind)) or "output_padding" in keywords
    if "conv" not in kind.lower() and not transposed:
        remarks = {**remarks, "kind": f"is a {kind}, which is taken for a convolution that is not transposed"}
    options = {
        "dtype": None,
        "out_channels": out,
        "kernel": kernel,
        "stride": _sizes(keywords.pop("stride", "1"), sides),
        "padding": _sizes(padding, sides),
        "dilation": dilation,
        "output_padding": _sizes(keywords.pop("output_padding", "0"), sides),
        "groups": int(keywords.pop("groups", 1)),
        "transposed": transposed,
        "bias": _has_bias(keywords),
    }
    return Wanted("conv", conv_input(channels, reaches), options, remarks={**remarks, **dropped(keywords)})


def _sizes(text: str, sides: int = 1) -> tuple[int, ...]:
    sizes = tuple(int(size) for size in re.split("[,x]", text.strip("(),")))
    if len(sizes) > 3:
        raise ValueError
    return sizes * sides if len(sizes) == 1 else sizes
