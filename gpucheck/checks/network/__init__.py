"""Checks of the networks between the hosts."""
