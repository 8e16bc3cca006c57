"""Drives the real ``outlast.core`` through seeded faults, in simulated time.

``world`` has the clock, the storage and the faults, ``nodes`` the agents and coordinators, and
``memory`` their snapshots. ``elastic``, ``invariant``, ``replicas`` and ``reporting`` are the kinds
of worker, and ``workers`` is what they share. Each promise is checked by ``world.require``, at the
place where it could be broken.

``python -m simulator FIRST COUNT [KIND ...]``, from ``tests``, runs many seeds.
"""
