"""OLD PATH, kept until its importers have moved."""

from hangbisect.ops.definitions.aten import as_aten as as_aten

__all__ = ["as_aten"]
