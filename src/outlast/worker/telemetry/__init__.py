"""A worker's metrics and step times."""
