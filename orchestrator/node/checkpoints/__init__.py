"""Checkpoints: what a disk holds of them, which is whole, and keeping a copy on another node."""
