"""What the tests share: launching Outlast, watching it, and test hosts."""
