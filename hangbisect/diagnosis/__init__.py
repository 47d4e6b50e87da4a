"""Interprets a program's recording or snapshot: its verdict, the suspect op, stalls and ranks."""
