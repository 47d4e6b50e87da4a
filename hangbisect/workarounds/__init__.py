"""Finding a way around a failure, and writing it as a `workaround.py` that needs only torch."""

from hangbisect.workarounds.find import find_workaround
from hangbisect.workarounds.overflow import overflow_workaround
from hangbisect.workarounds.text import workaround_text
from hangbisect.workarounds.workaround import Workaround, flags_workaround

__all__ = ["Workaround", "find_workaround", "flags_workaround", "overflow_workaround", "workaround_text"]
