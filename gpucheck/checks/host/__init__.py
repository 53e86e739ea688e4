"""Checks of one host at a time, from the facts that its agent read."""
