"""Reports as text. No thresholds."""
