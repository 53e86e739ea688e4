"""What `run` watches while the user's job runs, each in a thread beside the job's output."""
