"""Drives the real ``outlast.core`` through seeded faults, in simulated time.

``world`` has the clock, the storage and the promises, ``nodes`` the agents and coordinators, and
``workers`` the training. ``python -m simulator FIRST COUNT``, from ``tests``, runs many seeds.
"""
