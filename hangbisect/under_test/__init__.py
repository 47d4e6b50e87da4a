"""All that runs in the Python under test: Python 3.8, the standard library, and torch where it is needed.

This folder is sent over the link when it opens, so nothing is installed there. Its imports are relative.
"""
