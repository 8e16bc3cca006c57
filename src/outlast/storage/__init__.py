"""Where a run's files live: a file system or an object store, behind one interface."""
