"""Detecting hangs and stragglers, finding the rank to blame, and deciding whether to retry."""
