"""Connections between nodes: endpoints, links, the token handshake and copies of snapshots."""
