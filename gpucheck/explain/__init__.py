"""Finds the root cause in a failed job's logs. Its only I/O is reading its signatures."""
