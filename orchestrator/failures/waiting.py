"""Tells an exception that only ended a wait for other ranks from one that is the rank's own fault.

Such exceptions have too many wordings to list. They come from a collective of any framework, as their frame or their
words show, and speak of a time-out or a lost peer. A collective that refuses its arguments speaks of neither.

A process may also wait outside any collective: for a lock, a file or an answer that another process is to give.
"""

import re

from orchestrator.failures import origins
from orchestrator.failures.signatures import BY_KIND
from orchestrator.failures.signatures.model import Signature
from orchestrator.failures.tracebacks import Traceback

KINDS_OF_WAITING = ("peer-lost", "collective-timeout", "rendezvous-timeout", "wait-timeout")

_COLLECTIVE = (
    r"(?:barrier|broadcast|all_?reduce|all_?gather|all_?to_?all|reduce_scatter|gather|scatter|reduce|i?send|i?recv)"
)
# A frame is its `File` line and its line of source.
_FRAME_IN_A_COLLECTIVE = re.compile(
    r"torch/distributed/(?:distributed_c10d|c10d_logger|_functional_collectives|rendezvous|utils)\.py"
    r"|deepspeed/comm/|horovod/\w+/mpi_ops|jax/_src/distributed\.py|/device_communicators/|torch/distributed/rpc/"
    rf"|\b(?i:(?:dist|distributed|comm\w*|\w*group|pg|hvd)\.\w*{_COLLECTIVE})\w*\("
    r"|(?:\.|, in )\w*(?:barrier|wait_for_(?:everyone|rank|main|master|peer))"
    r"|\b\w*(?:work|handle|req|request|store)s?(?:\[\w+\])?\.wait\("
)
# These come from a collective whatever the frames are, as when it ran in the backward pass.
_SAYS_COLLECTIVE = re.compile(
    r"(?i)barrier|collective|\ball[_-]?(?:reduce|gather)\b|ProcessGroup(?:Wrapper|Gloo|NCCL)|gloo/|pair closure"
    r"|WorkNCCL|coordination ?service|MPI_ERR_"
    r"|waiting (?:for|on) (?:\w+ ){0,2}(?:ranks?\b|peers?\b|(?:main|master) (?:process|node))"
)
_TIMED_OUT = re.compile(
    r"(?i)\btim(?:e|ed|ing) ?out|Timeout(?:Error|Exception|:)|deadline.exceeded|did not (?:respond|arrive|join)"
)
_AT_THE_START = re.compile(r"init_process_group|rendezvous|in initialize$")
_FORMS_THE_JOB = re.compile(r"init_process_group|rendezvous|/elastic/|_store_based_barrier")
_AFTER_THE_START = re.compile(rf", in \w*(?:new_group|{_COLLECTIVE})")
_PEER_WENT_AWAY = re.compile(
    r"(?i)connection (?:was )?(?:closed|reset|refused|aborted|lost)|broken pipe|(?:socket|pair) clos"
    r"|(?:read|write) error|\bwritev |unexpected EOF"
    r"|(?:was|is) aborted|(?:remote|peer) \w* ?(?:exited|closed|died)|PROC_(?:FAILED|ABORTED)"
    r"|(?:task|rank|peer)[ :]\d+ (?:is down|died|has (?:died|crashed|exited))"
)
_WAITED = re.compile(r"(?i)monitored ?barrier|while waiting")
_FRAME_OF_A_WAIT = re.compile(
    r", in \w*(?:(?<![a-z])wait|acquire|handshake)|/(?:filelock|portalocker|fasteners)/"
    r"|\.(?:acquire|wait)\(|\bray\.get\("
)
_WAS_WAITING = re.compile(
    r"(?i)\bwait(?:ed|ing)\b|(?:\b|file)lock\b|GetTimeoutError|\bno (?:heartbeat|response|reply) from"
    r"|\b(?:did ?n.t|did not|never) (?:appear|arrive|respond|answer|report|check|connect|join|receive|become)"
    r"|\bpeers\b|\bRPC call\b|\b(?:ranks|workers|nodes) (?:did not|failed to) (?:reach|arrive|join)"
)
_FOR_ITS_OWN_DATA = re.compile(r"(?i)loader|\bbatch|prefetch")  # then this rank is the one that holds up the others
_RAN_OUT = re.compile(rf"{_TIMED_OUT.pattern}|\b(?:within|after|for) [\d.]+ ?(?:s|sec\w*|min\w*|tries|attempts)\b")
_LOCK_IS_HELD = re.compile(
    r"(?i)\block\b.{0,300} could not be acquired"
    r"|(?:could ?n.?t|failed to|unable to) (?:acquire|obtain) (?:\w+ ){0,2}lock"
    r"|^[\w.]*(?:AlreadyLocked|LockTimeout)|database is locked"
)
_OTHERS_ARE_LATE = re.compile(
    r"(?i)\b(?:other (?:ranks?|nodes?|processes)|rank[ _](?:0|zero)|main process) "
    r"(?:that )?(?:did ?n.t|never|has not|have not) (?:finish|complete|arrive|write|respond|produce|create|signal)"
    r"|\b(?:rank[ _](?:0|zero)|main process) (?:did ?n.t|never|has not) .{1,80} (?:within|after) [\d.]+ ?(?:s|min)"
)
# The caller's own mistakes, such as an argument named `timeout` of the wrong type.
_MISTAKE = re.compile(r"(?:Type|Value|Attribute|Name|Key|Index|Assertion|NotImplemented)Error")
_SAYS_IT_TIMED_OUT = re.compile(r"(?i)timed out|time.?out (?:while |when )?waiting")


def raised_in_a_collective(traceback: Traceback) -> bool:
    """Return True if the innermost frame is a call that waits for other ranks."""
    return bool(_FRAME_IN_A_COLLECTIVE.search("\n".join(traceback.last_frame)))


def job_had_formed(traceback: Traceback) -> bool:
    """Return True if the frames show a collective or a new group, and not the first meeting of the ranks."""
    frames = "\n".join(traceback.frames)
    return bool(_AFTER_THE_START.search(frames)) and not _FORMS_THE_JOB.search(frames)


def signature_of_wait(message: str, traceback: Traceback) -> Signature | None:
    """Return the signature of a time-out or a lost peer, if this exception was one. `message` may be several lines."""
    if _LOCK_IS_HELD.search(message) or _OTHERS_ARE_LATE.search(message):
        return BY_KIND["wait-timeout"]
    if _MISTAKE.match(message) and not (_WAS_WAITING.search(message) and _SAYS_IT_TIMED_OUT.search(message)):
        return None
    if raised_in_a_collective(traceback) or _SAYS_COLLECTIVE.search(message):
        return _wait_in_a_collective(message, traceback)
    if _FOR_ITS_OWN_DATA.search(message) or origins.is_remote(message, traceback.last_frame):
        return None
    was_waiting = _WAS_WAITING.search(message) or _FRAME_OF_A_WAIT.search("\n".join(traceback.last_frame))
    if was_waiting and _RAN_OUT.search(message):
        return BY_KIND["wait-timeout"]
    return None


def _wait_in_a_collective(message: str, traceback: Traceback) -> Signature | None:
    if _TIMED_OUT.search(message):
        at_the_start = any(_AT_THE_START.search(line) for line in traceback.last_frame)
        return BY_KIND["rendezvous-timeout" if at_the_start else "collective-timeout"]
    if _PEER_WENT_AWAY.search(message):
        return BY_KIND["peer-lost"]
    if _WAITED.search(message):
        return BY_KIND["collective-timeout"]
    return None
