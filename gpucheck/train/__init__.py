"""All of training. modes.py has the table of modes, and each mode has a folder."""
