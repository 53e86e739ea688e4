"""Typed records and the parsers of what users type. No I/O."""
