"""Gets a framework's files into the run, without making its training wait for the disk."""
