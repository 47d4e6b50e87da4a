"""What a run keeps on disk: its journal, and the other files of its folder."""
