"""The supervisor, which runs in the Python under test: standard library only, and Python 3.8.

It owns every deadline and kill, reports what it saw, and draws no verdict. Its files are sent over stdin when the
connection opens, so nothing is installed on the remote side.
"""
