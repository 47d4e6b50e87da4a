"""The parts of ops that `workaround.py` copies, and so run in the Python under test."""
