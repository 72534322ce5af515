"""Collective bandwidth: measuring it, finding what is slow, and keeping the results."""
