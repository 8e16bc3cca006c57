"""A run's journal: its records, the state that they come to, and the log that stores them."""
