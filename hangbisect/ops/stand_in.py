"""OLD PATH, kept until its importers have moved."""

from hangbisect.ops.catalogue import choosing_case as stand_in

__all__ = ["stand_in"]
