"""The user's process, which reaches the agents, starts jobs and watches them."""
