"""The errors that orch knows by their wording, in tables by subject. `model.py` says what an entry holds.

The first signature that matches a line wins, so `SIGNATURES` runs from the specific to the vague. A new pattern needs
one of the `KEYWORDS` in its lines. Patterns for GPU and RDMA errors are tested on the libraries' wording alone.
"""

import re
from functools import cache

from orchestrator.failures.signatures import findings, frameworks, gpu, host, job, network, stalls
from orchestrator.failures.signatures.model import Signature

# A line is looked at only if it holds one of these, in any case.
KEYWORDS = (
    *("error", "err_", "exception", "traceback", "interrupt", "fail", " fault", "fatal", "panic", "abort", "kill"),
    *("signal", "terminat", "exit", "memory", "memlock", "space left", "quota", "timeout", "timed out", "connect"),
    *("in use", "found", "completion", "retry", "cannot", "unable", "illegal", "gpu hang", "off the bus", "denied"),
    *("same gpu", "duplicate gpu", "no module", "no such", "no kernel", "broken pipe", "bad_alloc", "what()", "nan"),
    *("loss inf", ": inf", "world_size", "world size", "rank 0/", "rank 0 of", "nccl warn", "mismatch", "assert"),
    *("too many", "due to", "died", "could not", "nranks", " using ", "got stuck", "sigquit", "process name"),
    *("root cause", "failures:", "not enough", "is dead", "train_runtime", "training complete", "training finished"),
    *("waiting", "missing ranks", "no available", "not compatible", "unavailable", "final validation", "atomics"),
    *("invalid", "corrupt", "(): ", ".cpp:", "member: 1/", ".cc:", "set by environment", "barrier", "does not exist"),
    *("unbound variable", "not set", "is required", "couldn't", "can't", "cancelled", "ctrl-c", "enqueued", ": line "),
    *(".c:", "× ", "hangup", "sigterm", "sigint", "sighup", "was stopped", "limit exceeded", "[err]", "^c"),
    *("ctrl+c", "time limit"),
)

SIGNATURES = (
    *job.ECHOES,
    *job.AFTER_EFFECTS,
    *gpu.SIGNATURES,
    *host.SIGNATURES,
    *network.CAUSES,
    *job.SIGNATURES,
    *frameworks.SIGNATURES,
    *network.SYMPTOMS,
    *stalls.SIGNATURES,
    *gpu.VAGUE,
    *job.WRAPPERS,
    *findings.FINDINGS,
)
# The most general signature of each kind, which is the last.
BY_KIND = {signature.kind: signature for signature in SIGNATURES if signature.role != "stall"}
BY_SIGNAL = {signature.signal: signature for signature in findings.FINDINGS if signature.signal}


def match(line: str, frames: str = "") -> Signature | None:
    """Return the first signature that fits a line and, for an exception, its traceback's frames."""
    for pattern, signature in _compiled():
        if pattern.search(line) and re.search(signature.within, frames):
            return signature
    return None


@cache
def _compiled() -> list[tuple[re.Pattern[str], Signature]]:
    """Compile every pattern, with each `.*` bounded: a line that repeats a word would take quadratic time."""
    return [(re.compile(pattern.replace(".*", ".{0,500}")), each) for each in SIGNATURES for pattern in each.patterns]
