"""The lines behind `--check`: the result against a float64 reference on the CPU, block by block."""

from hangbisect.model.case import Case
from hangbisect.ops.embedded import tolerances
from hangbisect.ops.source import indented, phase, wrong_values
from hangbisect.ops.spec import Reference

_SMALLEST_STEP = {"fp32": 0.0, "fp16": 2**-24, "bf16": 0.0}
_BLOCK_VALUES = 2**23
# Past this much work, some seconds on two cores, evenly spread blocks stand for the rest.
_MOST_FLOPS = 7 * 10**11


def check_lines(case: Case, reference: Reference, flops: int, on_gpu: bool) -> list[str]:
    dtype = case.choices["dtype"]
    row_step = max(1, min(reference.rows, _BLOCK_VALUES // reference.row_values))
    group_step = max(1, _BLOCK_VALUES // (row_step * reference.row_values))
    skip = -(-flops // _MOST_FLOPS)
    tolerance = f"{tolerances()[dtype]:g}"
    if dtype == "fp32" and on_gpu:
        tolerance = f"{tolerances()['fp16']:g} if {reference.tf32} else {tolerance}"  # TF32 has fp16's digits
    floor = max(reference.scale, _SMALLEST_STEP[dtype] / tolerances()[dtype])
    names = ", ".join(["y", *reference.inputs])
    gradients = [f"{name}.grad" for name in reference.inputs if case.choices.get("backward") == "on"]
    compare = [
        *reference.want,
        f"bad = (got[some, rows] - want).abs() > tolerance * (want.abs() + {floor:.3g})",
        *wrong_values("bad.any()", 'f"{bad.sum()} differ, from row {rows.start + bad.nonzero()[0, 1]}"'),
    ]
    return [
        f"results = [t.detach().cpu() for t in [{', '.join(['y', *gradients])}]]",
        f"{names} = results[0], {', '.join(f'{name}.detach().cpu()' for name in reference.inputs)}",
        "",
        phase("check"),
        *wrong_values("not all(t.isfinite().all() for t in results)", '"NaN or infinity"'),
        f"got, tolerance = {reference.got}, {tolerance}",
        f"blocks = [(slice(g, g + {group_step}), slice(r, r + {row_step}))",
        f"          for g in range(0, {reference.groups}, {group_step})"
        f" for r in range(0, {reference.rows}, {row_step})]",
        f"for some, rows in {f'blocks[::{skip}] + blocks[-1:]' if skip > 1 else 'blocks'}:",
        *indented(compare),
    ]
