"""Reads cases from logs, lists and model files. A file may come from a stranger, so it is only ever data."""
