"""Checks that a State can be restored, and that the ranks hold what they seem to."""
