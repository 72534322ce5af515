"""Answers a controller's requests about the runs on this node. This code runs in the helper, not in a supervisor.

Each request's `op`, in `protocol/`, names its function. Read `runs.py` first, which polls, stops and lists runs.
`output.py` sends an attempt's output and stacks, and `cleaning.py` removes runs.

They use `supervisor_client.py` to reach a run's supervisor, and `attempt_client.py` to learn how one attempt stands.
Those two also cope with a supervisor that is frozen or gone.
"""
