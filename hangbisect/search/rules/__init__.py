"""Putting the evidence into a rule: the forms that are fitted, and the validator that tries to refute them."""
