"""Runs one case or one program in one environment."""
