"""What runs in the Python under test: standard library only, and Python 3.8.

These files are sent over stdin when a link opens, so nothing is installed on the far side.
"""
