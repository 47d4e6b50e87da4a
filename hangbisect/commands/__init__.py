"""From a job to its result: one file for each command."""
