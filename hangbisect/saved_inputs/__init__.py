"""Reads and slices, without torch, the tensors that `trace --save-inputs` saved."""
