"""A folder for each kind of process, and one for what they say to each other."""
