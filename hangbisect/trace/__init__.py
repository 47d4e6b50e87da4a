"""A running program to cases."""
