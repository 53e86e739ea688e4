"""Processes: the agent on each host, the mpirun launch, its watchdog and the ranks."""
