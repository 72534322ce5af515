"""One node's disk: the job's folder of checkpoints, and orch's backup store beside them.

Read `handlers.py` first: it answers every request. `listing.py` reads the job's folder, and only `placing.py` changes
it. `backup_store.py` keeps the manifests and copies, and `space.py` keeps the copies from filling the disk.
`read_ahead.py` warms the kernel's cache for a restart.
"""
