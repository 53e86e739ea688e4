"""Makes a plan from the hosts' facts and the findings, with no I/O."""
