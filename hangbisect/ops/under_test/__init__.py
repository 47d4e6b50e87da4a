"""The op-specific code that is copied into `workaround.py`, and so runs in the Python under test."""
