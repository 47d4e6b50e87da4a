"""The tensors that `trace --save-inputs` kept, read and cut without torch."""
