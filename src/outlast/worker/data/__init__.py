"""``Data``: which samples a rank gets in each step, and its random seeds."""
