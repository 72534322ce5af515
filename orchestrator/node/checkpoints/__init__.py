"""A job's checkpoints: recording each save, keeping it on two disks, and choosing the one to resume from.

A **save** is one writing of a checkpoint. Its **manifest** says which rank wrote which files, and in which attempt of
which training. Each disk has **books** beside the checkpoints, with manifests and orch's copies. A **survey** is what
all disks within reach hold. Every attempt has an **epoch**, which rises from run to run.

The rules are pure. Read `choice.py` first, and then:

    survey.py      where each file of a save is
    review.py      which saves a name stands for, and what has changed since they were recorded
    looks.py       whether a save without a manifest is complete; `layouts.py` knows the frameworks
    sameness.py    whether two trainings are the same
    names.py, pointers.py

Two procedures ask the disks through `pool.py`, so the controller, a copier and the tests all run the same ones:

    resumption.py  before an attempt: gives each rank its files
    watcher.py     during an attempt: records each save and has it copied

The rest touches one node: `disk.py` answers the requests, and `copier.py` is the process beside a supervisor.
"""
