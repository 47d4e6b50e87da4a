"""The search. It sees only the outcomes that its probe returns, and touches no process, clock, file or torch."""
