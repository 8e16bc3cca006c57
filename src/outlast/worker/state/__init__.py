"""``State``: its fields, how they are read at a commit, and how they are loaded or rolled back."""
