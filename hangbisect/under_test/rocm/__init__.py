"""Reading a ROCm process's queues from outside it. Nothing that is read is trusted: see `binary.Unreadable`."""
