"""What runs inside the traced program: standard library and torch only, and Python 3.8."""
