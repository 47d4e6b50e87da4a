"""What the supervisor, the tracer and hangbisect itself share: messages, the files of a trace, and secrets."""
