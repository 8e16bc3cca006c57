"""Process groups: forming them, and interrupting the waits on them."""
