"""The one interface to the operating system."""

from .linux import disk, exits, this_process

__all__ = ["disk", "exits", "this_process"]
