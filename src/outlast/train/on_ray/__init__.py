"""``engine="ray"``: a trainer's agents in the actors of a Ray cluster. Start at ``engine.py``."""
