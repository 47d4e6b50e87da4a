"""OLD PATH, kept until its importers have moved."""

from hangbisect.ops.definitions.conv.window import Window as Window

__all__ = ["Window"]
