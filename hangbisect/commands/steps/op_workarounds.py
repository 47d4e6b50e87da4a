"""Lets the search try workarounds on an op's case, and writes the file that it verified to the run's folder."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable

from msgspec.structs import replace

from hangbisect.codegen.kinds import kind_of
from hangbisect.codegen.verification import VERIFY, WORKAROUND
from hangbisect.codegen.workaround_file import workaround_text
from hangbisect.commands.steps.draft import ResultDraft
from hangbisect.model.case import Case, Change, changed
from hangbisect.model.machine import Machine
from hangbisect.model.workaround import Workaround
from hangbisect.remedies.search_space import space_of
from hangbisect.search.space import Space
from hangbisect.store import attachments, folder


def workaround_for(start: Case, change: Change) -> Workaround:
    """Return the change as a `Workaround`, labelled with the case's description.

    The label omits the case's flags, which are the user's own and may be many.
    """
    return Workaround(kind_of(start).description(start), change)


def space_with_workarounds(draft: ResultDraft, start: Case, machine: Machine) -> Space:
    attach = functools.partial(attachments.attach, draft.run.folder)
    return with_workaround_files(space_of(start, machine, draft.run.settings), start, machine, attach)


def with_workaround_files(space: Space, start: Case, machine: Machine, attach: Callable[[bytes], str]) -> Space:
    """Return the search space in which each patch is tried as the exact workaround.py that the user gets."""

    def with_the_file(case: Case, change: Change) -> Case:
        text = workaround_text([workaround_for(start, change)], machine)
        digest = attach(text.encode())
        # The script imports the file after its setup, which is too late for flags. So the case has them too.
        return replace(changed(case, Change(change.env, {})), files=case.files | {WORKAROUND: digest})

    return dataclasses.replace(
        space,
        apply=lambda case, change: with_the_file(case, change) if change.patches else changed(case, change),
        verified=lambda case, change: replace(with_the_file(case, change), params=case.params | {VERIFY: True}),
    )


def write_workaround(draft: ResultDraft, key: Hashable, change: Change, machine: Machine) -> None:
    """Write the workaround of the finding under `key`, beside those of other findings."""
    finding = draft.finding(key)
    assert finding is not None
    workaround = workaround_for(finding.start, change)
    taken = {other.workaround for other in draft.result("running").findings}
    paths = (draft.path / (f"workaround_{n}.py" if n > 1 else WORKAROUND) for n in itertools.count(1))
    path = next(path for path in paths if str(path) not in taken)
    folder.write(path, workaround_text([workaround], machine))
    draft.set_finding(key, replace(finding, workaround=str(path), workaround_words=workaround.description))
