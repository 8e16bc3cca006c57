"""Reads a saved state on all ranks together. No rank sees the layouts or the wishes of all."""
