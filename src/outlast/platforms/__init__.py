"""Turns flags and the environment into a ``Launch``. Start at ``launch_builder``."""
