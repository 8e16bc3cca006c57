"""One field of a ``State`` at a time: how each kind of value is read, encoded and loaded."""
