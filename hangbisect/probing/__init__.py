"""How one case runs on one stack."""
