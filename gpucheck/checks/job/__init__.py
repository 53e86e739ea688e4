"""Checks of work that was run: GPU trials, collectives and the commands of users."""
