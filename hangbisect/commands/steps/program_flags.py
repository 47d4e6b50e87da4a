"""The search for cures, with a traced program itself as the probe."""

from msgspec.structs import replace

from hangbisect.commands.steps.traced_program import Traced, TracedProgram
from hangbisect.model.call import device_of
from hangbisect.model.case import Case, Change
from hangbisect.model.outcome import Outcome
from hangbisect.model.workaround import harm_of
from hangbisect.remedies.search_space import space_of
from hangbisect.search.search import Search
from hangbisect.search.space import Effort, Strictness

# A passing run of a program may take far longer than a failing one.
_COST_OF_A_FAILING_RUN = 4.0


class CameOnlyOnce(Exception):
    """The program has since run to its end with no change."""

    def __init__(self, passing: Traced) -> None:
        self.recording = passing.recording


def flags_that_cure(program: TracedProgram, failed: Traced) -> Change | None:
    """The least harmful of them."""
    draft, unserved = program.draft, [failed]

    def probe(case: Case, strictness: Strictness) -> Outcome:
        flags = str(_flags_from(failed.case, case)) or "no change"
        traced = unserved.pop() if unserved else program.run(case, f"Running the program with {flags}.")
        draft.run.stop.check()
        if failure := traced.failure:
            return replace(traced.outcome, verdict=failure.verdict, message=failure.message)
        return traced.outcome

    machine = draft.machine
    if not machine.gpu:
        machine = replace(program.runner.machine, device=_device_of(failed, program))
    space = space_of(failed.case, machine, draft.run.settings)
    effort = Effort(lambda: _COST_OF_A_FAILING_RUN, confirm=False)
    found: list[Change] = []
    search = Search(failed.case, space, probe, effort, lambda known: found.extend(known.finding.cures))
    search.find_cures()
    known = search.conclusion()
    if found and known and known.finding.failures == 1 and not failed.outcome.fatal:
        again = program.run(failed.case, "Running the program with no change, to see that the flags matter.")
        draft.run.stop.check()
        if again.outcome.passed and not again.failure:
            raise CameOnlyOnce(again)
    return min(found, key=harm_of, default=None)


def _flags_from(before: Case, after: Case) -> Change:
    names = sorted(before.env.keys() | after.env.keys())
    return Change({name: after.env.get(name) for name in names if after.env.get(name) != before.env.get(name)}, {})


def _device_of(traced: Traced, program: TracedProgram) -> str:
    if given := program.draft.run.settings.device:
        return given
    if not traced.recording.cases:
        return program.runner.machine.device or "cpu"
    return "cuda:0" if any(device_of(call).startswith("cuda") for call in traced.recording.cases) else "cpu"
