"""What to try against a failure. Only `search` tries it, and decides what was shown."""
