"""``Data(invariant=True)``: the same bits on any number of workers. Start at ``passes``."""
