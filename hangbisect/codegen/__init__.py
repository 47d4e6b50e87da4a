"""Renders a case as the script that is run, which is also its repro.

`kinds` has one entry for each kind of case.
"""
