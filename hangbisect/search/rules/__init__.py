"""Finds a rule for the sizes that fail: candidate rules are fitted to the evidence, and then tested
for refutation.
"""
