"""The flags and variables of the launchers that ``outlast run`` stands in for."""
