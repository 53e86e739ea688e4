"""Turns facts into findings, with no I/O. registry.py lists the checks."""
