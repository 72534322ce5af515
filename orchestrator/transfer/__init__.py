"""Moves files between machines, from the controller's side. `node/files/` is the nodes' side.

An **entry** describes a file, link or folder. Its **path** is where it arrives, below the folder that is written, and
its **place** is where it lies on the machine that has it. A **snapshot** lists a run's code, and names each file's
**content** by its SHA-256 **digest**.

Read `delivery.py` first: it works out what each node lacks. `relay.py` then moves the bytes, along a `route.py`.
Between this machine and a node they go over SSH, or beside it: see `direct.py`.

    `orch copy`     copy.py, receipts.py
    `orch fetch`    fetch.py, merge.py, provenance.py, receipts.py
    `job.sync`      walk.py and sync.py pick the files, snapshot.py lists them, storing.py keeps them in contents.py,
                    and workdirs.py puts them on the nodes. unchanged.py spares an unchanged project most of that
    checkpoints     resume.py decides what a launch resumes from, and checkpoints.py reaches the nodes' disks
"""
