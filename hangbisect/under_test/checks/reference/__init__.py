"""Checks an op's result by recomputing it in float64 on the CPU: of a large one, only slices (excerpts).

Scripts carry copies of what they need from here, so these modules import only each other.
"""
