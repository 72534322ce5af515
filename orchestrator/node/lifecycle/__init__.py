"""The rules of a run, as pure machines: they are given an event and the time, and they return actions.

They open no socket or file, start no thread and read no clock. So `tests/simulation/` runs them as they are, and
`supervise/` performs their actions on a real node.

A run's **pool** is its **members**, which run the job, and its spares. Every node of the pool has a **supervisor**.
The best-placed supervisor that lives, usually rank 0's, also runs the **coordinator**, which starts each attempt, stops
it, and decides what follows.

Read `coordinator.py` first, and then:

    policy.py       whether there is another attempt, and on which nodes
    roster.py       whom a coordinator hears
    lease.py        why two attempts never run at once
    voting.py       why two coordinators never make different attempts
    supervisor.py   a node's side of all that
    attempt.py      one attempt on one node, from arming to the last process
    marks.py        which controller a node obeys
    turns.py        which run gets a node's GPUs
"""
