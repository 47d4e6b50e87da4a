"""Checks an op's result by recomputing it in float64 on the CPU. Of a large result, only slices (excerpts) are
checked.

Scripts carry copies of what they need from here, so these modules import only each other.
"""
