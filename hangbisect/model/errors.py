"""The exceptions that end a run early. Every message is written for the user."""

from typing import ClassVar, Literal

Status = Literal["running", "finished", "budget", "untestable", "wedged", "interrupted"]


class UsageError(Exception):
    """Bad usage or input, or a run folder that cannot be written."""


class Stop(Exception):
    """Raised when no more probes can run. What was found so far is still the result."""

    status: ClassVar[Status]


class BudgetSpent(Stop):
    status = "budget"


class Untestable(Stop):
    status = "untestable"


class Wedged(Stop):
    status = "wedged"


class Interrupted(Stop):
    status = "interrupted"
