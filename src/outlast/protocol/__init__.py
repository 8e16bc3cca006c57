"""What processes say to each other, and the records of the event log."""
