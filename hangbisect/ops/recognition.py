"""OLD PATH, kept until its importers have moved."""

from hangbisect.ops.catalogue import recognised_case as as_known

__all__ = ["as_known"]
