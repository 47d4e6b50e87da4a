"""The probes of one hunt for a workaround, and what they have shown."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangbisect.codegen.verification import WORKAROUND
from hangbisect.codegen.workaround_file import workaround_text
from hangbisect.model.case import Case, Change, changed
from hangbisect.model.machine import Machine
from hangbisect.model.outcome import Outcome
from hangbisect.model.workaround import Workaround


@dataclass
class Trials:
    machine: Machine
    probe: Callable[[Case], Outcome]
    attach: Callable[[bytes], str]
    outcomes: dict[bytes, Outcome] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def failures(self) -> int:
        return sum(outcome.failed for outcome in self.outcomes.values())

    def outcome(self, case: Case) -> Outcome:
        """No case is run twice."""
        if case.key not in self.outcomes:
            self.outcomes[case.key] = self.probe(case)
        return self.outcomes[case.key]

    def verified(self, workaround: Change, case: Case) -> Change | None:
        """The workaround with its time, if the case passes under it with right values and gradients."""
        digest = self.attach(workaround_text([Workaround("", workaround)], self.machine).encode())
        # The script imports the file after its setup, which is too late for flags. So the case has them too.
        flagged = changed(case, Change(workaround.env, {}))
        outcome = self.outcome(
            replace(flagged, files={**case.files, WORKAROUND: digest}, params=case.params | {"verify": True})
        )
        self.seconds[str(workaround)] = outcome.op_seconds or 0
        return workaround if outcome.passed else None
