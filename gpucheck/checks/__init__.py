"""Facts -> findings. Pure, a file per topic."""
