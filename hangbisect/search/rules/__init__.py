"""Finds a rule for the sizes that fail: it fits candidate rules to the evidence, and tries to refute them."""
