"""``outlast timeline``: a run's history as one HTML file. Start at ``document``."""
