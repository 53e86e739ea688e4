"""What the launcher, the agents and the ranks say to each other."""
