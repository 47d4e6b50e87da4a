"""A float64 reference for checking a convolution, built from products alone.

Its rows run along the first spatial dim.
"""

import math
from collections.abc import Sequence

from hangbisect.ops.definitions.conv.window import Window
from hangbisect.ops.spec import BlockReference

Shape = tuple[int, ...]


def reference(
    inputs: Sequence[str], shapes: Sequence[Shape], windows: Sequence[Window], groups: int
) -> BlockReference:
    """Return the convolution's reference. `shapes` are the input's, the weight's and the result's."""
    batch, _, rows, *_ = shapes[2]
    # A plain 2D convolution's script is in users' reports and stored runs, so its text is fixed.
    method = _by_patches if len(windows) == 2 and not windows[0].transposed else _by_taps
    want, row_values = method(shapes, windows, groups)
    bias = f" + b[:{', None' * (len(windows) - 1)}]" if "b" in inputs else ""
    want.append(f"want = want.transpose(1, 2){bias}")
    return BlockReference(inputs, "y.transpose(1, 2)", batch, rows, row_values, want, uses_cudnn=True)


def _by_patches(shapes: Sequence[Shape], windows: Sequence[Window], groups: int) -> tuple[list[str], int]:
    (down, across), (_, out, _, width), fan_in = windows, shapes[2], math.prod(shapes[1][1:])
    kernel, stride = (down.kernel, across.kernel), (down.stride, across.stride)
    want = [
        f"band = torch.nn.functional.pad(x[some], {(across.padding, across.padding, down.padding, down.padding)})",
        f"band = band[:, :, rows.start * {down.stride} : (rows.stop - 1) * {down.stride} + {down.reach}].double()",
        f"patches = torch.nn.functional.unfold(band, {kernel}, {(down.dilation, across.dilation)}, 0, {stride})",
        f"patches, filters = patches.unflatten(1, ({groups}, -1)), w.double().reshape({groups}, -1, {fan_in})",
        f'want = torch.einsum("ngkl,gok->ngol", patches, filters).reshape(len(band), {out}, -1, {width})',
    ]
    return want, width * max(out, fan_in * groups)


def _by_taps(shapes: Sequence[Shape], windows: Sequence[Window], groups: int) -> tuple[list[str], int]:
    """Return lines that sum one product for each position in the kernel, and the number of values in one row.

    Each kernel position links index n of the result to n * stride + offset of the input. Transposing swaps the two.
    """
    image, weight, result = shapes
    steps = [(window.stride, window.padding, window.dilation) for window in windows]
    if windows[0].transposed:
        stepping, stepped, filters = "reads", "writes", "gio"
    else:
        stepping, stepped, filters = "writes", "reads", "goi"
    want = [
        "want = torch.zeros(y[some, :, rows].shape, dtype=torch.float64)",
        f"for tap in torch.ones({weight[2:]}).nonzero().tolist():  # each place in the kernel",
        "    sources, targets = [], []",
        f"    for side, (stride, padding, dilation) in enumerate({steps}):",
        f"        {stepping} = torch.arange({'x' if stepping == 'reads' else 'y'}.shape[2 + side])",
        f"        {stepped} = {stepping} * stride - padding + tap[side] * dilation",
        "        writes = writes - (0 if side else rows.start)",
        "        inside = (reads >= 0) & (reads < x.shape[2 + side])",
        "        inside &= (writes >= 0) & (writes < want.shape[2 + side])",
        "        sources.append(reads[inside])",
        "        targets.append(writes[inside])",
        '    source, target = ((..., *torch.meshgrid(*at, indexing="ij")) for at in (sources, targets))',
        f"    part = x[some][source].double().unflatten(1, {(groups, image[1] // groups)})",
        f"    filters = w[(..., *tap)].double().unflatten(0, {(groups, weight[0] // groups)})",
        f'    want[target] += torch.einsum("ngi...,{filters}->ngo...", part, filters).flatten(1, 2)',
    ]
    return want, max(shape[1] * math.prod(shape[3:]) for shape in (image, result))
