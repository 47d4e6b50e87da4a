"""Checking and saving an op's values. It runs in the Python under test, and needs only torch."""
