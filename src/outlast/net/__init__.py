"""Connections between agents and the coordinator: endpoints, links and the token handshake."""
