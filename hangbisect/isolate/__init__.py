"""Running a script in a process of its own, here or behind a launcher, and saying how it ended."""
