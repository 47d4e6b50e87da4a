"""Everything specific to each op.

`definitions/` has one entry for each, and other code asks through `catalogue`.
"""
