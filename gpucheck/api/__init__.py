"""Probe, check, plan and launch: a function per command, each returning a Report."""
