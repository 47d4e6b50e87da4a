"""OLD PATH, kept until its importers have moved."""

from hangbisect.ops.definitions.matmul import LAYOUTS as LAYOUTS

__all__ = ["LAYOUTS"]
