"""Playbooks: a small subset of Ansible's. What is accepted behaves as there, and the rest is refused."""
