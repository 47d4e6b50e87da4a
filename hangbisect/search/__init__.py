"""The search: functions of a case and a probe. No process, clock, file or torch."""
