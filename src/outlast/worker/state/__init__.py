"""``State`` as a whole: flattening it, loading it, and keeping its last commit."""
