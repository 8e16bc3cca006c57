"""Moving a state: into the agent's memory, and back from peers, memory or storage."""
