"""Reads a ROCm process's GPU queues from outside it. Nothing that is read is trusted: see `binary.Unreadable`."""
