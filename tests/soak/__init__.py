"""Trains every kind of job on three nodes through a seeded mix of real faults: ``make soak``.

``kinds`` lists the jobs, whose scripts are in ``scripts/soaked``. A ``site`` is where one of them
runs, ``faults`` strike it, and ``promises`` are checked after each. ``run`` does that for one kind
and seed, and ``__main__`` shares the faults out among such runs.
"""
