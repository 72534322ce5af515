"""Lines in which a process or its shell says that it was told to stop.

Unlike a launcher's report (`launchers.py`), such a line may be about a helper process, or about a normal end. So it
counts only if the job had not finished and did not go on.
"""

import re

from orchestrator.failures.launchers import Death, Sender, signal_from_outside

_PROGRAM = r" +(?:\w+=\S+ +)*\S*(?:python|torchrun|deepspeed|accelerate|swift|mpirun|srun|bash)"
# Each pattern, with its signal and its sender. None takes the signal from the pattern's first group.
_NOTICES: tuple[tuple[str, str | None, Sender], ...] = (
    (r"\b(SIG(?:TERM|INT|HUP)) (?:received|caught)", None, ""),
    (r"\b(?i:received|caught|got)(?: an?)?(?: signal)?:? (?:Signals\.)?(SIG(?:TERM|INT|HUP))\b", None, ""),
    (r"\b(?:[Rr]eceived|Forwarding) signal:? (1|2|15)\b", None, ""),
    (r"\b[Ss]ignal (1|2|15) (?:received|caught)", None, ""),
    (rf"^Terminated$|line \d+: +\d+ Terminated{_PROGRAM}", "SIGTERM", ""),
    (rf"^Hangup$|line \d+: +\d+ Hangup{_PROGRAM}", "SIGHUP", ""),
    (r"^\^C(?! [a-z])|Detected KeyboardInterrupt", "SIGINT", ""),
    (r"^srun: Job step aborted", "SIGTERM", "slurm"),
    (r"Job '\S+' was stopped", "SIGTERM", "ray"),
)
_ONLY_A_PLAN = re.compile(r"(?i)\b(?:if|when|once|until|unless)\b.{0,60}(?:sig|receiv)")
_COMPILED = [(re.compile(pattern), signal, sender) for pattern, signal, sender in _NOTICES]


def read(time: float | None, text: str) -> Death | None:
    """Return the signal that this line tells of, if it does."""
    for pattern, signal, sender in _COMPILED:
        found = pattern.search(text)
        if found and not _ONLY_A_PLAN.search(text):
            return signal_from_outside(signal or found[1], text, time, sender)
    return None
