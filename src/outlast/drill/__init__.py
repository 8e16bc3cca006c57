"""``outlast drill``: compares runs with injected faults to a baseline. Start at ``runner``."""
