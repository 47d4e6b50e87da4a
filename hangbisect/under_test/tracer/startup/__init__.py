"""This folder alone goes on the program's PYTHONPATH, so that it hides none of the program's modules."""
