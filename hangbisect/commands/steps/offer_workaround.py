"""Finding a workaround for a finding, and putting its file in the run's folder."""

import functools
import itertools
from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from hangbisect.codegen.workaround_file import workaround_text
from hangbisect.commands.steps.draft import ResultDraft
from hangbisect.execution.cache import CachedProbe
from hangbisect.execution.case_runner import CaseRunner
from hangbisect.model.case import Case, Change
from hangbisect.model.errors import BudgetSpent
from hangbisect.model.workaround import Workaround
from hangbisect.remedies.find import find_workaround
from hangbisect.search.conclusion import Conclusion
from hangbisect.search.space import FULL_TIMEOUT
from hangbisect.store import attachments, folder


def verified(
    draft: ResultDraft,
    probe: CachedProbe,
    runner: CaseRunner,
    start: Case,
    known: Conclusion | None,
    remedies: Sequence[Change] | None,
) -> Workaround | None:
    """With `remedies` it may spend hangs. Without, it tries only what is `known` to suggest."""
    try:
        return find_workaround(
            start,
            passed=known.passed if known else (),
            failed=(known.finding.smallest,) if known else (),
            cures=known.finding.cures if known else (),
            machine=runner.machine,
            probe=lambda case: probe(case, FULL_TIMEOUT),
            attach=functools.partial(attachments.attach, draft.run.folder),
            remedies=remedies or (),
            may_hang=remedies is not None,
        )
    finally:
        draft.count(probe.served)


def suggest(draft: ResultDraft, key: Hashable, probe: CachedProbe, runner: CaseRunner, known: Conclusion) -> None:
    """After a search: a workaround where its passes or cures suggest one."""
    finding = draft.finding(key)
    # A fault that comes and goes, or has gone, would let any workaround pass.
    if finding is None or not finding.complete or finding.failure_rate is not None:
        return
    try:
        found = verified(draft, probe, runner, finding.start, known, None)
    except BudgetSpent:  # the search itself has ended
        return
    if found:
        taken = {other.workaround for other in draft.result("running").findings}
        paths = (draft.path / (f"workaround_{n}.py" if n > 1 else "workaround.py") for n in itertools.count(1))
        path = next(path for path in paths if str(path) not in taken)
        folder.write(path, workaround_text([found], runner.machine))
        draft.set_finding(key, replace(finding, workaround=str(path), workaround_words=found.description))
