"""Copies of a snapshot's parts on other nodes: who fetches what, and when."""
