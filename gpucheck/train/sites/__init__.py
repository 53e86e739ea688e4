"""What the modes share in which each rank is a site that holds its own rows."""
