"""Whether an op's result is right: the same inputs again, in float64 on the CPU, in pieces where they are large.

Scripts embed these modules as one text, so they import only each other, and no two define one name.
"""
