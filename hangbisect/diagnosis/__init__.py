"""What a record or a snapshot of a program means: its verdict, the suspect op, stalls and ranks."""
