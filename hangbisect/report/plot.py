"""Plots every probe of a finding against the dims that matter. This needs the `plot` extra."""

import importlib.util
import io
from collections.abc import Sequence
from typing import Any

from hangbisect.codegen.kinds import describe
from hangbisect.model.case import Case
from hangbisect.model.errors import UsageError
from hangbisect.model.outcome import Outcome
from hangbisect.model.results import Finding
from hangbisect.ops.naming import dim_names
from hangbisect.report.findings import with_named_sizes

# The kinds of probe differ in shape as well as colour.
_STYLES: dict[str, dict[str, Any]] = {
    "passed": {"marker": "o", "s": 14, "color": "#0072b2", "alpha": 0.6},
    "passed with other settings": {"marker": "+", "s": 60, "color": "#009e73"},
    "not testable": {"marker": "s", "s": 14, "color": "#999999"},
    "failed otherwise": {"marker": "^", "s": 40, "color": "#cc79a7"},
    "failed": {"marker": "x", "s": 50, "color": "#d55e00", "zorder": 3},
}
_MARKS: dict[str, dict[str, Any]] = {
    "start": {"marker": "s", "s": 170, "edgecolors": "black"},
    "boundary": {"marker": "D", "s": 260, "edgecolors": "#0072b2"},
    "smallest": {"marker": "*", "s": 420, "edgecolors": "black"},
}


def require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib: install hangbisect with its `plot` extra")


def plot_png(findings: Sequence[Finding], probes: Sequence[Sequence[tuple[Case, Outcome]]]) -> bytes:
    """Draw one panel for each finding, from its own list of probes, and return the PNG."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.8 * len(findings)), layout="constrained")
    panels = figure.subplots(len(findings), squeeze=False)[:, 0]
    for axes, finding, own in zip(panels, findings, probes, strict=True):
        _draw(axes, finding, own)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    return png.getvalue()


def _draw(axes: Any, finding: Finding, probes: Sequence[tuple[Case, Outcome]]) -> None:
    smallest = finding.smallest
    dims = list(finding.matters or smallest.axes)[:2]

    def points(cases: Sequence[tuple[int, Case]]) -> tuple[list[int], list[int]]:
        """Return the cases' x and y. If only one dim matters, y is the probe's number."""
        shown = [(n, case) for n, case in cases if case.axes.keys() == smallest.axes.keys()]
        across = [case.axes[dims[0]] if dims else 1 for _, case in shown]
        return across, [case.axes[dims[1]] if len(dims) > 1 else n for n, case in shown]

    numbered = [(n, case, _kind(case, outcome, finding)) for n, (case, outcome) in enumerate(probes, 1)]
    for kind, style in _STYLES.items():
        if own := [(n, case) for n, case, its in numbered if its == kind]:
            axes.scatter(*points(own), label=f"{kind} ({len(own)})", **style)
    marked = {"start": [finding.start], "boundary": finding.boundary, "smallest": [smallest]}
    for name, cases in marked.items():
        first = [(next((n for n, probed, _ in numbered if probed == case), 0), case) for case in cases]
        if (place := points(first))[0]:
            axes.scatter(*place, label=name, facecolors="none", linewidths=1.3, zorder=4, **_MARKS[name])
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    if len(dims) > 1:
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:.0f}")
    names = dim_names(smallest)
    axes.set(xlabel=names[dims[0]] if dims else "", ylabel=names[dims[1]] if len(dims) > 1 else "probe")
    title = f"{finding.verdict} at {describe(smallest)[:80]}" + (
        f"\n{with_named_sizes(finding.rule, finding)}" if finding.rule else ""
    )
    axes.set_title(title, parse_math=False, fontsize=11)
    axes.grid(alpha=0.25)
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, labelspacing=1.2)


def _kind(case: Case, outcome: Outcome, finding: Finding) -> str:
    if outcome.passed:
        alike = any((case.env, case.choices) == (own.env, own.choices) for own in (finding.start, finding.smallest))
        return "passed" if alike else "passed with other settings"
    if not outcome.failed:
        return "not testable"
    same = outcome.verdict == finding.verdict or (finding.verdict == "slow" and outcome.timed_out)
    return "failed" if same else "failed otherwise"
