"""Explains why a run failed, from its logs and from what its supervisors saw.

When one rank fails, every other rank soon prints an error too. This package reads them all and gives one *verdict*:
where the failure began, the lines that show it, and the fix. A *signature* is a known error, recognised by its
wording. A *clue* is a log line that could explain a failure. An error is *outlived* if the job went on after it. Each
node is a *suspect*, with *candidate* explanations that are ranked by their *weight*.

Read `verdict.py` first: it says how the cause is chosen. The data flows like this:

    logfiles.py       plain log files -> `NodeEvidence` (`model.py`); `run/explain.py` does the same for a run
    reader.py         one node's log -> its clues (`skimming.py`, `collector.py`, `survival.py`, `waiting.py`)
    launchers.py      one node's log -> the deaths and signals that it reports (`stop_notices.py`)
    suspects.py       one node's clues and exit codes -> its candidates (`origins.py`, `library_trail.py`)
    verdict.py        all nodes' candidates -> the `Verdict`, whose kind is one of `kinds.py`
    corroboration.py  the verdict, checked against the kernel's log and the ranks' collectives

Four modules serve a job that still runs: `progress.py` reads its step and loss, `live.py` warns about it, `folding.py`
shortens its tracebacks, and `stacks.py` compares its ranks' stacks.
"""
