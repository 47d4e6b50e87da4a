"""The bug report: a summary, and folded below it the details and the fields of ROCm's or PyTorch's issue form."""

from collections.abc import Mapping, Sequence
from typing import Literal

from hangbisect.model.machine import Machine
from hangbisect.model.outcome import FAILURES
from hangbisect.model.results import Comparison, Finding, Isolation, Result
from hangbisect.ops import catalogue
from hangbisect.report import details, formatting, stacks, summary, traced
from hangbisect.report.machine_facts import facts, operating_system, rocm_version
from hangbisect.report.markup import escaped, fenced, folded, joined, table
from hangbisect.under_test.os import shell
from hangbisect.version import VERSION

Form = Literal["rocm", "pytorch"]

# The table of environments is folded unless it fits beside the repro, or beside what stands in its place.
_LINES_WITH_ENVIRONMENTS, _LEAST_LINES = 20, 14
_SAVED_INPUTS = (
    "**This run's folder holds saved inputs, which are the program's own data, just as it was.** "
    "Secrets are kept out of its other files."
)


def bug_report(found: Result | Comparison, form: Form = "rocm", *, has_saved_inputs: bool = False) -> str:
    """Return the text of report.md. Where nothing points at a vendor, it says so and has no form's fields."""
    versions = []
    if isinstance(found, Comparison):
        tested = (target.result for target in reversed(found.targets) if not target.skipped)
        result = found.first_bad_result or next(tested, found.targets[-1].result)
        environments = table(*formatting.environments(found))
        is_short = len(found.targets) + max(_LEAST_LINES, summary.script_lines(result)) <= _LINES_WITH_ENVIRONMENTS
        versions = [
            escaped(formatting.first_bad(found)),
            environments if is_short else folded("Each environment", [environments]),
        ]
    else:
        result = found
    problem = [
        *summary.blocks(result),
        *versions,
        _SAVED_INPUTS if has_saved_inputs else "",
        *details.folds(result),
    ]
    title, scripts = summary.title(result), [block for finding in result.findings for block in _script(finding)]
    probes = formatting.counted(result.probes.total, "probe")
    machine = [
        fenced("\n".join(f"{name}: {text}" for name, text in facts(result.machine))),
        f"Written by hangbisect {VERSION}"
        + (f" from {probes}, {result.probes.failing} failing." if result.probes.total else ".")
        + _how_they_ran(result.isolation),
    ]
    whole_repro, whole_machine = folded("repro.py", scripts), folded("The machine", machine)
    if why_not := _why_no_bug_report(result):
        blocks = [f"# {title}", f"This is no bug report: {why_not}.", *problem, whole_repro, whole_machine]
    elif form == "pytorch":
        fields = {"🐛 Describe the bug": [*problem, whole_repro], "Versions": [whole_machine]}
        blocks = [f"# {title}", *_under_headings(fields)]
    else:
        others = _under_headings(_other_fields_for_rocm(result, scripts, machine))
        what = (
            "repro.py, the machine, and the form's other fields"
            if scripts
            else "The machine, and the form's other fields"
        )
        blocks = [f"# [Issue]: {title}", *_under_headings({"Problem Description": problem}), folded(what, others)]
    return formatting.printable(joined(blocks)) + "\n"


def _under_headings(fields: Mapping[str, Sequence[str]]) -> list[str]:
    return [block for name, body in fields.items() for block in (f"### {name}", *body)]


def _other_fields_for_rocm(result: Result, scripts: list[str], more: list[str]) -> dict[str, list[str]]:
    machine = result.machine
    below = (
        f"driver {machine.driver or 'unknown'}" if machine.is_windows else f"kernel {machine.kernel or 'unknown'}"
    )
    return {
        "Operating System": [escaped(f"{operating_system(machine) or 'Unknown'}, {below}")],
        "CPU": [escaped(machine.cpu or "Unknown")],
        "GPU": [
            escaped(", ".join(filter(None, (machine.gpu, machine.true_target))) or "None was used or identified")
        ],
        "ROCm Version": [escaped(rocm_version(machine))],
        "ROCm Component": [_component(result)],
        "Installation Method": [escaped(machine.installation or "Not determined")],
        "Installed ROCm Packages / Versions": [_packages(machine)],
        "Steps to Reproduce": scripts or _steps_of_the_program(result),
        "(Optional for Linux users) Output of /opt/rocm/bin/rocminfo --support": ["Not collected."],
        "Additional Information": more,
    }


def _how_they_ran(isolation: Isolation) -> str:
    beside = f" {isolation.beside_spares} ran beside spare processes, which a confirmation never does."
    shared = f" {isolation.shared} ran in a process that cases shared."
    return (beside if isolation.beside_spares else "") + (shared if isolation.shared else "")


def _why_no_bug_report(result: Result) -> str | None:
    if result.verdict == "pass" and result.trace:
        return "nothing was seen to fail"
    verdicts = {finding.verdict for finding in result.findings} | {result.verdict}
    if "unsupported" in verdicts and not verdicts & set(FAILURES):
        return "this environment does not support what was asked of it"
    return (
        None
        if traced.is_for_a_vendor(result)
        else "nothing in it points at torch or at the GPU's software, so look at the program first"
    )


def _packages(machine: Machine) -> str:
    lines = [f"{name} {version}" for name, version in machine.packages.items()]
    return fenced("\n".join(lines)) if lines else "None found."


def _component(result: Result) -> str:
    stalled = result.trace.stall.processes if result.trace and result.trace.stall else ()
    hung = [process for finding in result.findings for process in finding.processes]
    if seen := stacks.rocm_components(hung or stalled):
        return f"{seen[0]}{''.join(f', called from {name}' for name in seen[1:])}, by the native stack."
    usual = sorted({name for finding in result.findings for name in catalogue.rocm_libraries(finding.smallest)})
    if usual and result.machine.backend == "rocm":
        return f"Not determined. The op usually runs in {', '.join(usual)}."
    return "Not determined."


def _steps_of_the_program(result: Result) -> list[str]:
    """Return the steps for a result that has no repro script."""
    if not result.trace or result.trace.verdict not in FAILURES:
        return ["Nothing to reproduce."]
    if not result.trace.program:
        return ["Not known: the program was already running when it was looked at."]
    return ["No shorter script is known to fail. The program was run as:", fenced(shell.join(result.trace.program))]


def _script(finding: Finding) -> list[str]:
    if not finding.script:
        return []
    name = (finding.repro or "repro.py").replace("\\", "/").rpartition("/")[2]
    beside = [
        f"It reads `{name}`, which lies beside it. "
        "**That file holds the program's own data:** look before you share it."
        for name in finding.smallest.files
    ]
    own = ["**The values in it come from the program's own data.**"] if finding.data and not beside else []
    return [
        *beside,
        *own,
        f"Save this as `{name}` and run it with `python`. It prints each phase as it enters it.",
        fenced(finding.script, "python"),
    ]
