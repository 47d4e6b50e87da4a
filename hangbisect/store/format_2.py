"""Converts the journals of hangbisect 0.2.0 (format 2), whose records have the current keys."""

from msgspec.structs import replace

from hangbisect.model.outcome import Outcome
from hangbisect.store.records import End, Header, Record


def with_todays_verdict(record: Record) -> Record:
    """Give a program that the user stopped the verdict `interrupted`, which 0.2.0 wrote as `unsupported`."""
    if isinstance(record, End) and (record.outcome.verdict, record.outcome.stopped_for) == ("unsupported", "user"):
        return replace(record, outcome=replace(record.outcome, verdict="interrupted"))
    return record


def holds_for_todays_script(header: Header, outcome: Outcome) -> bool:
    """Whether this failure under 0.2.0's `--check` still counts, though the text of the checks has changed.

    It does if it came before the check, so a hang is not repeated. What the old check found is checked again.
    """
    is_checked_by_0_2_0 = header.hangbisect == "0.2.0" and header.job.settings.check
    return is_checked_by_0_2_0 and outcome.failed and outcome.phase != "check"
