"""All that runs in the Python under test: Python 3.8, the standard library, and torch where it is needed.

This folder is sent to the supervisor when it starts, so nothing is installed there. Its imports are relative.
"""
