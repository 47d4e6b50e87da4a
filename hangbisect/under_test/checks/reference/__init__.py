"""Whether an op's result is right: the same inputs again, in float64 on the CPU, in excerpts where they are large.

Scripts carry copies of what they need from here, so these modules import only each other.
"""
