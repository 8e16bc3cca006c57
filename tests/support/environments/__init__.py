"""Real networks, schedulers and servers that tests start, each in namespaces of its own."""
