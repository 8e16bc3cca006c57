"""What runs inside a training process. ``link`` and ``probe`` serve plain scripts too."""
