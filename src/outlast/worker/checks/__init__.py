"""Checks that find mistakes in a training script before a failure makes them costly."""
