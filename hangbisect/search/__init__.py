"""The search: it sees only the outcomes that its probe returns. No process, clock, file or torch."""
