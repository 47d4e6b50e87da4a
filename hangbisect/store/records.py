"""The lines of a journal."""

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
    """The first line. Another follows where a later hangbisect went on with the run in its own format."""

    format: int
    hangbisect: str
    job: Job


class Facts(_Record, frozen=True):
    environment: int = msgspec.field(name="stack")
    machine: Machine
    failed_control: int | None = None  # the probe in which its control failed before any case had run


class Start(_Record, frozen=True):
    id: int
    environment: int = msgspec.field(name="stack")
    role: Role
    entry: int | None  # the row of the result that it serves, if any
    case: Case
    script: str | None  # a digest of the text that ran. None for a program, or if the text is not known
    deadline: float
    boot_id: str
    time: float
    alone: bool = True  # no spare was to be alive beside it


class Counted(_Record, frozen=True):
    """How far the loop of a running probe has got. It is all that is known if the machine then goes down."""

    id: int
    count: LoopCount


class End(_Record, frozen=True):
    id: int
    outcome: Outcome


class Void(_Record, frozen=True):
    """The probe showed nothing, and may run again."""

    id: int
    why: str


class Wedge(_Record, frozen=True):
    """The device was bad after this probe."""

    id: int


Record = Header | Facts | Start | Counted | End | Void | Wedge
