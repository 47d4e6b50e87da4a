"""The one interface to the operating system."""
