"""Trains the GPT example on three nodes through a seeded mix of real faults: ``make soak``."""
