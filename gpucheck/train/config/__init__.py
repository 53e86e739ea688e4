"""What the configs of all modes share. The launcher reads these without torch."""
