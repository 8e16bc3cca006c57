"""A trainer's processes: its agent, its workers' entry point, and what passes between them."""
