"""Copies this install to the hosts that lack it, in layers that are named by their content."""
