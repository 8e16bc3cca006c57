"""The supervisor of an ``@elastic`` job, and its parts."""
