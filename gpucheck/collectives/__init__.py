"""The table of operations, the timing loop and the two communicators."""
