"""Reads a convolution from a command line of MIOpenDriver."""

from hangbisect.readers import command_line
from hangbisect.readers.reader_types import GARBLED, OTHER_DTYPE, Passage, Reading, Skipped, Wanted, dropped

_DTYPES = {"conv": "fp32", "convfp16": "fp16", "convbfp16": "bf16"}
# The driver's options that a case can represent, each with its letter and its default.
_HELD = {
    "batchsize": ("n", "100"),
    "in_channels": ("c", "3"),
    "out_channels": ("k", "32"),
    "spatial_dim": ("_", "2"),
    "group_count": ("g", "1"),
    "bias": ("b", "0"),
    "mode": ("m", "conv"),
    "forw": ("F", "0"),  # forward, and both gradients
    "pad_mode": ("z", "default"),
    **{
        f"{name}_{side}": (letter, default)
        for name, letters, default in (
            ("in", "!HW", "32"),
            ("fil", "@yx", "3"),
            ("conv_stride", "#uv", "1"),
            ("pad", "$pq", "0"),
            ("dilation", "^lj", "1"),
            ("trans_output_pad", "%YX", "0"),
        )
        for side, letter in zip("dhw", letters, strict=True)
    },
}
_LAYOUTS = {"I": "in_layout", "f": "fil_layout", "O": "out_layout"}
_OF_THE_BENCHMARK = {"t": "time", "i": "iter", "V": "verify", "w": "wall", "s": "search", "P": "printconv"}
_LONG_NAMES = {letter: name for name, (letter, _) in _HELD.items()} | _LAYOUTS | _OF_THE_BENCHMARK
OPTIONS = frozenset((*_LONG_NAMES, *_LONG_NAMES.values(), "S", "solution"))

_LOGGED_OPENINGS = ("batchsize in_channels in_h in_w out_channels", "batchsize in_channels in_d in_h in_w")
_WINDOW = {"kernel": "fil", "stride": "conv_stride", "padding": "pad", "dilation": "dilation"}


def read_command(passage: Passage) -> Reading:
    command = command_line.parse(passage, _LONG_NAMES, OPTIONS)
    kind, given = command.head[-1], command.options
    if not given:
        return GARBLED
    if not kind.startswith("conv"):
        return Skipped("is not a convolution", kind[:40])
    if kind not in _DTYPES:
        return OTHER_DTYPE
    # A logged command gives the direction after all of the sizes, so one without it is incomplete.
    if not given.get("forw") and "Command" in command.head:
        return GARBLED
    if not given.get("forw") and command.may_be_cut(_LOGGED_OPENINGS):
        return command_line.UNFINISHED
    return _convolution(given, _DTYPES[kind])


def _convolution(given: dict[str, str], dtype: str) -> Reading:
    values = {name: default for name, (_, default) in _HELD.items()} | given
    sides = {"2": "hw", "3": "dhw"}[values["spatial_dim"]]
    transposed = {"conv": False, "trans": True}[values["mode"]]
    if values["pad_mode"] != "default":
        return Skipped("has a --pad_mode: give its padding with -p and -q")
    sizes = ["batchsize", "in_channels", *(f"in_{side}" for side in sides)]
    defaulted = [n for n in (*sizes, "out_channels", *(f"fil_{side}" for side in sides)) if n not in given]
    if "in_channels" in defaulted and "in_h" in defaulted:
        return GARBLED
    window = _WINDOW | ({"output_padding": "trans_output_pad"} if transposed else {})
    channels_last = f"N{sides.upper()}C"
    layout = channels_last if given.get("in_layout") == channels_last else f"NC{sides.upper()}"
    options = {
        "dtype": dtype,
        "out_channels": int(values["out_channels"]),
        **{ours: tuple(int(values[f"{theirs}_{side}"]) for side in sides) for ours, theirs in window.items()},
        "groups": max(1, int(values["group_count"])),
        "transposed": transposed,
        "bias": int(values["bias"]) != 0,
        "backward": int(values["forw"]) != 1,
        "layout": "channels-last" if layout == channels_last else "contiguous",
    }
    kept = {*_HELD, *_OF_THE_BENCHMARK.values(), *(name for name in _LAYOUTS.values() if given.get(name) == layout)}
    remarks = dropped({name: value for name, value in given.items() if name not in kept})
    if defaulted:
        remarks["defaults"] = "takes the driver's " + ", ".join(f"{name} {values[name]}" for name in defaulted)
    return Wanted("conv", tuple(int(values[name]) for name in sizes), options, remarks=remarks)
