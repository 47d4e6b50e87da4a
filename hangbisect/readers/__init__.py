"""Files to cases. A file may come from a stranger, so nothing in one is ever more than data."""
