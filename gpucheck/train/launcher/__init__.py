"""The launcher's side of training: the plan, the launch, restarts and the run's folder."""
