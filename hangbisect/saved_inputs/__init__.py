"""Shrinking the tensors that `trace --save-inputs` kept. All of it runs in our own process, without torch."""

from hangbisect.saved_inputs.shrink import ShrunkInputs, shrink_inputs

__all__ = ["ShrunkInputs", "shrink_inputs"]
