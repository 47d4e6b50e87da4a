"""Checks and saves an op's values. This code runs in the Python under test, and needs only torch."""
