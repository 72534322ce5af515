"""The effects of a run on a node: processes, sockets and files. The rules are in `lifecycle/`.

Read `driver.py` first. It is the supervisor's process, and runs an `attempt_driver.py` for each attempt. Two more
processes may run beside it: `guard.py`, and the copier of checkpoints behind `copier_line.py`.

The helper serves a controller through `attempts.py` and `watching.py`. They find a supervisor through `supervisors.py`,
and what there is of an attempt through `presence.py`.
"""
