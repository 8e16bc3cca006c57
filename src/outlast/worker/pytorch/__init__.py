"""Helpers for torch itself: tensors, GPUs, its private names, and every patch of it."""
