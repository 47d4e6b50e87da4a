"""The types of record in a journal, one to a line."""

from typing import Literal

import msgspec

from hangbisect.model.case import Case
from hangbisect.model.machine import Machine
from hangbisect.model.outcome import LoopCount, Outcome
from hangbisect.model.settings import Job

FORMAT = 3
ANY_SCRIPT = "any"  # in place of a digest: the outcome holds for the case, whatever its script's text is now

# "control" is the first control on an environment, and "health" any later check of its device.
Role = Literal["case", "program", "control", "health"]


class _Record(msgspec.Struct, frozen=True, tag=str.lower):
    pass


class Header(_Record, frozen=True):
    """The journal's first line. Another follows wherever a later hangbisect continued the run in its own format."""

    format: int
    hangbisect: str
    job: Job


class Facts(_Record, frozen=True):
    environment: int = msgspec.field(name="stack")
    machine: Machine
    # The id of the probe in which the control failed, if it did before any case had run.
    failed_control: int | None = None


class Start(_Record, frozen=True):
    id: int
    environment: int = msgspec.field(name="stack")
    role: Role
    entry: int | None  # the row of the result that the probe belongs to, if any
    case: Case
    script: str | None  # a digest of the text that ran. None for a program, or if the text is not known
    deadline: float
    boot_id: str
    time: float
    alone: bool = True  # it was to run with no spare process alive


class Counted(_Record, frozen=True):
    """How far the loop of a running probe has got. It is all that is known if the machine then goes down."""

    id: int
    count: LoopCount


class End(_Record, frozen=True):
    id: int
    outcome: Outcome


class Void(_Record, frozen=True):
    """Cancels a probe that showed nothing, so that its case may run again."""

    id: int
    why: str


class Wedge(_Record, frozen=True):
    """Records that the device was wedged after this probe."""

    id: int


Record = Header | Facts | Start | Counted | End | Void | Wedge
