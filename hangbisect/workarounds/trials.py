"""The probes of one hunt for a workaround, and what they have shown."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangbisect.case import Case, Change, changed
from hangbisect.machine.facts import Machine
from hangbisect.outcome import Outcome
from hangbisect.scripts.verification import WORKAROUND
from hangbisect.workarounds.text import workaround_text
from hangbisect.workarounds.workaround import Workaround


@dataclass
class Trials:
    machine: Machine
    probe: Callable[[Case], Outcome]
    attach: Callable[[bytes], str]
    outcomes: dict[bytes, Outcome] = field(default_factory=dict)

    @property
    def failures(self) -> int:
        return sum(outcome.failed for outcome in self.outcomes.values())

    def outcome(self, case: Case) -> Outcome:
        """No case is run twice."""
        if case.key not in self.outcomes:
            self.outcomes[case.key] = self.probe(case)
        return self.outcomes[case.key]

    def verified(self, workaround: Workaround, case: Case) -> Workaround | None:
        """The workaround with its time, if the case passes under it with right values and gradients."""
        digest = self.attach(workaround_text([workaround], self.machine).encode())
        # The script imports the file after its setup, which is too late for flags. So the case has them too.
        flagged = changed(case, Change(workaround.change.env, {}))
        outcome = self.outcome(replace(flagged, files={**case.files, WORKAROUND: digest}))
        return replace(workaround, seconds=outcome.op_seconds) if outcome.passed else None
