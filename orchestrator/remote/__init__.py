"""Transports, the helper's bootstrap, and fan-out over nodes."""
