"""What the terminal and the bug report both say of a finding."""

import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from hangbisect.codegen.kinds import describe, label
from hangbisect.model.case import Case
from hangbisect.model.results import Finding, RuleEvidence
from hangbisect.ops.naming import dim_names
from hangbisect.report.formatting import Lines, Table, counted, where, with_text

_MOST_ROWS = 24
_MOST_SIZES = 5
# A driver also logs routine events.
_TROUBLE = re.compile(r"fault|timeout|reset|\bhang|Xid|wedged|lost", re.IGNORECASE)


def what_happened(finding: Finding) -> str:
    return f"{finding.message.removeprefix('wrong values: ')}{where(finding.phase)}"


def certainty(finding: Finding) -> str:
    """Say whether the finding is confirmed, and whether its search is complete."""
    confirmed = "confirmed" if finding.confirmed else "not confirmed"
    return confirmed if finding.complete else f"{confirmed}; search not complete"


def with_named_sizes(text: str, finding: Finding) -> str:
    """Return a text from the search with each dim's key, such as `d1` or `2.out`, replaced by its display name."""
    names = dim_names(finding.smallest)
    return re.sub(r"(?<![\w.])(?:\d+\.\w+|d\d+)\b", lambda key: names.get(key[0], key[0]), text)


def main_lines(finding: Finding, place: str = "") -> Lines:
    """Return the finding's most important labelled lines. `place` is the user's layer and line, if known."""
    rate = f"{finding.failure_rate or 0:.0%}: {finding.failures} of {finding.runs} runs of failing cases"
    late = finding.late.sentences if finding.late else ()
    logged = list(filter(_TROUBLE.search, finding.kernel_log.lines if finding.kernel_log else ()))
    cures = "; ".join(map(str, finding.cures))
    workaround = finding.workaround_words and f"run {place or 'the op'} {finding.workaround_words}"
    lines = [
        ("Data", finding.data),
        ("Cause", "a mistake of the program's, and no fault of the driver's" if finding.programs_mistake else ""),
        *(("In a loop", with_named_sizes(sentence, finding)) for sentence in late[:1]),
        ("Failure rate", rate if finding.failure_rate else ""),
        ("Passes", "; ".join(_difference(finding.smallest, case) for case in finding.boundary)),
        ("Works with", cures and (cures if finding.cures_confirmed else f"{cures} (luck is not ruled out)")),
        ("Workaround", workaround),
        *_rule(finding, place),
        *(("Loops", with_named_sizes(sentence, finding)) for sentence in late[1:]),
        *(("Kernel log", line) for line in logged[:1]),
        *(("Note", with_named_sizes(note, finding)) for note in finding.notes),
    ]
    return with_text(lines)


def further_lines(finding: Finding) -> Lines:
    """Return labelled lines for the rest of what the search learnt."""
    useless = ", ".join(map(str, finding.did_not_help))
    nearest = finding.nearest_working
    is_steady = finding.failure_rate is None and not finding.late
    lines = [
        ("Started from", describe(finding.start)),
        ("Matters", with_named_sizes(", ".join(finding.matters), finding)),
        ("Do not matter", with_named_sizes(", ".join(finding.does_not_matter), finding)),
        ("Nearest pass", _difference(finding.start, nearest) if nearest else ""),
        ("No help", useless and f"{useless} (tried in groups, on some of the sizes that fail)"),
        ("Failure rate", f"{finding.failures} of {finding.runs} runs of failing cases" if is_steady else ""),
        *(("Also seen", f"{o.verdict} at {describe(o.case)}: {o.message}") for o in finding.also_seen),
        ("Not run", " and ".join(f"the {name}" for name in finding.skipped)),
        ("Note", finding.stacks_problem and f"Some native stacks are missing: {finding.stacks_problem}"),
    ]
    return with_text(lines)


def _rule(finding: Finding, place: str) -> Lines:
    """Return the rule as a claim about the sizes that were tried, and how many of them lie on each side."""
    if not finding.rule:
        return []
    subject = "the sequence" if len(finding.smallest.steps) > 1 else place or "it"
    rule = f"{subject} failed {_as_a_clause(with_named_sizes(finding.rule, finding))}, at each size tried"
    evidence = finding.rule_evidence
    return with_text(
        [("Rule", rule), ("Rests on", _counts(evidence, dim_names(finding.smallest)) if evidence else "")]
    )


def _as_a_clause(rule: str) -> str:
    return rule if rule.startswith(("when ", "at any size", "at the least")) else f"with {rule}"


def _counts(evidence: RuleEvidence, names: Mapping[str, str]) -> str:
    sizes = "; ".join(f"{names.get(dim, dim)} {_some(sizes)}" for dim, sizes in evidence.failed_at.items())
    inside = f"{counted(evidence.failing, 'failing case')} inside the rule{sizes and f' (with {sizes})'}"
    return f"{inside}, {evidence.passing} passing outside it. Untried sizes may differ"


def _some(sizes: Sequence[int]) -> str:
    if len(sizes) > _MOST_SIZES:
        return f"from {sizes[0]} to {sizes[-1]}"
    return " or ".join(filter(None, [", ".join(map(str, sizes[:-1])), *map(str, sizes[-1:])]))


def _difference(failing: Case, passing: Case) -> str:
    if len(failing.steps) != len(passing.steps):
        keys = [step.key for step in failing.steps]
        rest = [replace(part, env={}, switches={}, loop=None).key for part in passing.parts]
        dropped = next((n + 1 for n in range(len(keys)) if keys[:n] + keys[n + 1 :] == rest), None)
        return f"without step {dropped} ({label(failing.steps[dropped - 1])})" if dropped else describe(passing)
    names = dim_names(failing)
    changed = {dim: size for dim, size in passing.axes.items() if size != failing.axes[dim]}
    return "with " + ", ".join(
        f"{names[dim]} {size} in place of {failing.axes[dim]}" for dim, size in changed.items()
    )


def sizes(finding: Finding) -> Table:
    """Return a row for each dim and setting: its value at the start, in the smallest case, and where it passes."""
    start, smallest, names = finding.start, finding.smallest, dim_names(finding.smallest)
    alike = len(start.steps) == len(smallest.steps)
    rows = [] if alike else [["steps", str(len(start.steps)), str(len(smallest.steps)), ""]]
    for dim, size in list(smallest.axes.items())[:_MOST_ROWS]:
        passes = [
            c.axes[dim] for c in finding.boundary if len(c.steps) == len(smallest.steps) and c.axes[dim] != size
        ]
        at_first = str(start.axes.get(dim, "")) if alike else ""
        rows.append([names[dim], at_first, str(size), ", ".join(map(str, passes))])
    for name, value in start.choices.items():
        cures = [cure.choices[name] for cure in finding.cures if str(cure) == f"{name} {cure.choices.get(name)}"]
        if cures or name == "dtype" or value != smallest.choices[name] or start.alternatives:
            rows.append([name, value, smallest.choices[name], ", ".join(cures)])
    rows += [[name, value, smallest.env.get(name, "unset"), ""] for name, value in start.env.items()]
    rows += [
        [name, str(value), str(smallest.switches.get(name, "default")), ""]
        for name, value in start.switches.items()
    ]
    return ["", "start", "smallest", "passes at"], rows
