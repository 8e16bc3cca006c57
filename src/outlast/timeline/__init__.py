"""``outlast timeline``: a run's story as one HTML file. Start at ``document``."""
