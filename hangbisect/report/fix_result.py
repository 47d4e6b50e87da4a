"""What the terminal and the bug report say of the result of `fix`."""

from hangbisect.model.results import Fix, FixState
from hangbisect.report.formatting import Lines, counted, with_text

_HEADLINES: dict[FixState, tuple[str, str]] = {
    "fixed": ("FIXED", "after {runs} of the program"),
    "works": ("WORKS", "after {runs} of the program, but that is not confirmed"),
    "passes": ("PASS", "the program ran to its end, and needed nothing"),
    "unverified": ("NOT VERIFIED", "after {runs} of the program"),
    "intermittent": ("INTERMITTENT", "after {runs} of the program"),
    "fails": ("NOT FIXED", "after {runs} of the program"),
}


def headline(fix: Fix) -> tuple[str, str]:
    """Return the verdict's word, and the text that follows it."""
    word, text = _HEADLINES[fix.state or ("works" if fix.works else "fails")]
    return word, text.format(runs=counted(fix.runs, "run"))


def lines(fix: Fix) -> Lines:
    """Return labelled lines for the remedies, the runs that support them, and the notes."""
    return with_text(
        [
            *(("Remedy" if fix.works else "Applied", _remedy_first(change)) for change in fix.changes),
            ("Evidence", _evidence(fix)),
            *([] if fix.works else _tried(fix)),
            ("Speed", fix.speed),
            *(("Note", note) for note in fix.notes),
        ]
    )


def _remedy_first(change: str) -> str:
    """Turn "SUBJECT, now REMEDY" around, since the end of a long line is what a screen cuts."""
    subject, now, remedy = change.partition(", now ")
    return f"{remedy}, for {subject}" if now else change


def tried(fix: Fix) -> Lines:
    """Return the remedies that did not help, unless `lines` has them."""
    return _tried(fix) if fix.works else []


def _tried(fix: Fix) -> Lines:
    return with_text([("No help", ", ".join(fix.tried))])


def _evidence(fix: Fix) -> str:
    without, with_it = fix.evidence.without, fix.evidence.with_it
    if not with_it.runs:
        return ""
    if not fix.works:
        change = "further change" if fix.changes and fix.state == "fails" else "change"
        return (
            f"With no {change}, {without.failures} of {without.runs} runs failed; "
            f"with a remedy, {with_it.failures} of {with_it.runs}."
        )
    untraced = " The last run was not traced." if fix.confirmed else ""
    return (
        f"Without it, {without.failures} of {without.runs} runs failed; "
        f"with it, {with_it.failures} of {with_it.runs}.{untraced}"
    )
