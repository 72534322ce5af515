"""Multi-node GPU training over SSH. The public Python surface is `orchestrator.api`."""

__version__ = "0.1.0"
