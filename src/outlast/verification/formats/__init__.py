"""One module for each checkpoint format's rules."""
