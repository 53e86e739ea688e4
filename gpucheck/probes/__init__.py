"""Facts about the host this runs on, a file per topic. No verdicts."""
