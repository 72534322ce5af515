"""Chooses the one explanation of a run: which node failed first, why, the lines that show it, and the fix.

Clocks differ, and the rank that caused a failure often exits after those that it brought down. So the kind of evidence
decides (`suspects.Weight` has the order), and time only breaks ties. Beyond that:

- After-effects give way to their cause. These are a parent's report of its child, an error in a destructor, a later
  time-out, a vague GPU error after a precise one, and the SIGKILL with which a launcher cleans up.
- The rank that was waited for is blamed, not the one that reports the wait (`missing_ranks.py`). With only time-outs
  and lost connections to go on, the one node or rank that did not complain is named, or the peer whose address the
  error gives. The evidence then says that this is an inference.
- An error that the job outlived is no cause (`survival.py`). A traceback in a warning or a thread counts only if
  something then failed of it. A connection that is lost after training has finished does not count.
- A log that ends in an error has failed, even if a batch script then prints "job finished".
- A log that ends in a wait has failed too (`signatures/stalls.py`), and the wait comes before Slurm's time limit.
  A copy of a running job's log can end that way by chance.
- Of several torchrun attempts in one file, the last counts, once it has trained and come to an end of its own.
- torchrun's own "Root Cause" covers one node, so it is used only for ranks and exit codes.
- When orch is unsure, it says so: the kind is `unknown`, and the evidence is the first error.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from orchestrator.failures import missing_ranks, stacks
from orchestrator.failures.model import NodeEvidence, Verdict
from orchestrator.failures.signatures import BY_KIND
from orchestrator.failures.signatures.model import Signature
from orchestrator.failures.suspects import Candidate, Suspect, Weight
from orchestrator.failures.waiting import KINDS_OF_WAITING
from orchestrator.text import shortened

_LONGEST_CAUSE = 200
_LONGEST_LINE = 400
_MOST_RANKS_NAMED = 8
_MOST_STACK_GROUPS = 4
_KINDS_FROM_OUTSIDE = ("node-lost", "killed", "terminated")  # a retry may help, even if every node had it
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+")
_FIX_FOR_HANG_WITHOUT_CULPRIT = (
    "If the pause is normal, raise `hang_timeout`. If all ranks wait in one collective, check the fabric with "
    "`orch doctor` and `orch rccl-bench`."
)
_FIX_WHERE_NOBODY_WAS_LATE = (
    "No rank was late, so a GPU or a link is stuck, and a longer time-out will not help. Look for a reset or an Xid in "
    "`dmesg -T`, check the nodes with `orch doctor --deep`, and find the link with `orch rccl-bench --locate`. If the "
    "job had more nodes than these, give their logs too."
)


class _Blame(NamedTuple):
    """A node, and the explanation that points at it."""

    suspect: Suspect
    candidate: Candidate

    @property
    def quote(self) -> str:
        return f"{self.suspect.node.name}: {self.candidate.detail}"


def explain(nodes: Sequence[NodeEvidence]) -> Verdict | None:
    """Return the verdict on these nodes, or None for a run that is healthy or was only told to stop."""
    suspects = _without_batch_script([Suspect(node) for node in nodes])
    _name_after_hosts(suspects)
    ranking = [_Blame(suspect, suspect.best) for suspect in suspects if suspect.best]
    ranking.sort(key=lambda blame: (blame.candidate.order, blame.suspect.failed_at))

    if ranking and ranking[0].candidate.weight <= Weight.UNEXPLAINED:
        return _verdict(_at_origin(ranking[0], suspects), suspects)
    if any(node.stacks is not None for node in nodes):
        return _explain_hang(ranking, suspects)
    if not any(_went_wrong(suspect) for suspect in suspects):
        return _never_formed(suspects) or _nan_loss(suspects)
    return _verdict(_blame_on_weak_evidence(ranking, suspects), suspects)


def _without_batch_script(suspects: list[Suspect]) -> list[Suspect]:
    """Leave out a batch script's log, which is no node's, if the tasks' own logs say why they ended."""
    tasks = [suspect for suspect in suspects if not suspect.only_relays]
    explanations = [suspect.best for suspect in tasks if suspect.best and not suspect.best.doubtful]
    return tasks if any(each.weight <= Weight.SYMPTOM for each in explanations) else suspects


def _name_after_hosts(suspects: list[Suspect]) -> None:
    """Give a node that is named after a job or a task the name of its host, if no other node has that host."""
    hosts = [suspect.log.rank_reports.own_host for suspect in suspects]
    taken = Counter([*hosts, *(suspect.node.name for suspect in suspects)])
    for suspect, host in zip(suspects, hosts, strict=True):
        if suspect.node.prefers_host_name and host and taken[host] == 1:
            suspect.node = replace(suspect.node, name=host)


def _at_origin(blame: _Blame, suspects: list[Suspect]) -> _Blame:
    """Move the blame to the node of the rank that raised the error, if other ranks passed it on and printed it."""
    candidate = blame.candidate
    if not candidate.relayed or candidate.rank is None:
        return blame
    origins = [suspect for suspect in suspects if suspect.has_rank(candidate.rank)]
    return _Blame(origins[0], candidate) if len(origins) == 1 else blame


def _went_wrong(suspect: Suspect) -> bool:
    """Return True if something failed on this node of its own accord."""
    if suspect.node.state == "stopped":
        return bool(suspect.deaths) and any(not suspect.came_after_stop(each) for each in suspect.candidates)
    if suspect.node.state == "running":
        return bool(suspect.deaths and suspect.candidates)
    return any(not each.doubtful or suspect.node.state == "failed" for each in suspect.candidates)


def _blame_on_weak_evidence(ranking: list[_Blame], suspects: list[Suspect]) -> _Blame:
    """Choose among unconfirmed errors, time-outs and lost connections."""
    blame = _at_origin(ranking[0], suspects)
    symptoms = [each for each in ranking if each.candidate.weight == Weight.SYMPTOM and not each.candidate.doubtful]
    if symptoms and (blame.candidate.doubtful or blame.candidate.weight >= Weight.HINT):
        blame = symptoms[0]  # a time-out means that nobody had died
    # Whoever holds a lock takes no part in what the logs count, and may be on any node.
    if blame.candidate.weight < Weight.SYMPTOM or blame.candidate.kind == "wait-timeout":
        return blame
    return _rank_waited_for(blame, suspects) or _nobody_was_late(blame, suspects) or _peer_waited_for(blame, suspects)


def _nobody_was_late(witness: _Blame, suspects: list[Suspect]) -> _Blame | None:
    """Point at a GPU or a link, if every rank had started the collective that timed out."""
    candidate = witness.candidate
    if candidate.wording is not BY_KIND["collective-timeout"]:
        return None
    logs = [suspect.log for suspect in suspects]
    world_size = max((log.world_size.size for log in logs if log.world_size), default=0)
    world_size = max(world_size, sum(suspect.node.nproc or 0 for suspect in suspects))
    every_node_waited = all(log.rank_reports.timed_out or log.rank_reports.enqueued for log in logs)
    if not every_node_waited or not missing_ranks.all_had_started([log.rank_reports for log in logs], world_size):
        return None
    cause = "a collective timed out, although every rank had started it"
    signature = candidate.wording._replace(cause=cause, fix=_FIX_WHERE_NOBODY_WAS_LATE)
    return _Blame(witness.suspect, replace(candidate, signature=signature))


def _waits(suspects: list[Suspect]) -> missing_ranks.Waits:
    waits = missing_ranks.Waits(timed_out=set(), lost_a_peer=set())
    for suspect in suspects:
        waits.timed_out.update(suspect.ranks_that_timed_out)
        waits.lost_a_peer.update(suspect.ranks_that_lost_a_peer)
    return waits


def _rank_waited_for(witness: _Blame, suspects: list[Suspect]) -> _Blame | None:
    """Blame the rank that the time-outs name, or that the watchdogs' counts single out."""
    if witness.candidate.kind not in KINDS_OF_WAITING:
        return None
    missing = missing_ranks.find([suspect.log.rank_reports for suspect in suspects], _waits(suspects))
    if not missing:
        return None
    if missing.mismatch:
        signature = BY_KIND["collective-mismatch"]
        lines = missing.lines
    else:
        signature = witness.candidate.wording
        lines = [witness.candidate.detail, *missing.lines]
    evidence = list(dict.fromkeys(lines))
    if missing.within_group:
        signature = BY_KIND["collective-timeout"]
        signature = signature._replace(cause=f"{signature.cause}: {missing.within_group} did not join it")
    if not missing.ranks:
        return _Blame(witness.suspect, Candidate(Weight.SYMPTOM, signature.kind, "", evidence, signature=signature))

    rank = missing.ranks[0]
    signature = _naming_ranks(signature, missing)
    candidate = Candidate(
        Weight.SYMPTOM, signature.kind, "", evidence, rank=rank, signature=signature, was_awaited=True
    )
    owners = [suspect for suspect in suspects if suspect.has_rank(rank)]
    if not owners:
        owners = [suspect for suspect in suspects if not suspect.log.rank_reports.ranks or len(suspects) == 1]
    if len(owners) == 1:
        return _Blame(owners[0], replace(candidate, weight=Weight.HINT))
    return _Blame(witness.suspect, candidate)


def _naming_ranks(signature: Signature, missing: missing_ranks.MissingRanks) -> Signature:
    """Return the signature with a cause that says which ranks were missing."""
    numbers = ", ".join(map(str, missing.ranks[:_MOST_RANKS_NAMED]))
    who = f"ranks {numbers}" if len(missing.ranks) > 1 else f"rank {numbers}"
    if signature.kind == "peer-lost":
        return signature._replace(cause=f"{who} went away before it joined the others, and no log says why")
    if signature.names_missing_rank:
        return signature._replace(cause=signature.cause.replace("rank 0", who))
    what = "called another" if missing.mismatch else "did not join it"
    return signature._replace(cause=f"{signature.cause}: {who} {what}")


def _peer_waited_for(witness: _Blame, suspects: list[Suspect]) -> _Blame:
    """Blame the node that complains of nothing while every error points elsewhere. Failing that, keep the witness."""
    symptom = witness.candidate
    if symptom.kind not in (*KINDS_OF_WAITING, "rdma-retry-exceeded"):
        return witness
    if symptom.kind == "collective-timeout" and (blame := _rank_that_did_not_time_out(witness, suspects)):
        return blame

    quiet = [each for each in suspects if all(one.weight < Weight.CONNECTION for one in each.candidates)]
    finished = [each for each in quiet if each.node.state == "succeeded"]
    named = [each for each in quiet if each.is_named_in(symptom.detail)]
    if symptom.kind == "rdma-retry-exceeded":  # the fabric may be at fault, so silence alone shows nothing
        quiet = named
        finished = []
    if symptom.kind == "peer-lost" and not (finished or named) and (blame := _rank_that_finished(witness, suspects)):
        return blame

    if finished:
        peer = min(finished, key=lambda each: (each not in named, each.node.ended or 0))
        return _Blame(peer, Candidate(Weight.HINT, "left-early", "", [witness.quote]))
    if len(named) == 1:
        peer = named[0]
        inference = f"that peer is {peer.node.name}, which reported no error"
    elif len(quiet) == 1:
        peer = quiet[0]
        inference = f"{peer.node.name} alone reported no error, so it is probably the one that did not answer"
    else:
        return witness
    evidence = [witness.quote, inference]
    return _Blame(peer, Candidate(Weight.HINT, symptom.kind, "", evidence, signature=symptom.signature))


def _rank_that_did_not_time_out(witness: _Blame, suspects: list[Suspect]) -> _Blame | None:
    """Blame the one rank that torchrun had to stop, if ranks timed out on every node."""
    silent = []
    for suspect in suspects:
        for death in suspect.log.launcher.deaths.values():
            was_stopped = death not in suspect.deaths
            if was_stopped and all(candidate.rank != death.rank for candidate in suspect.candidates):
                silent.append((suspect, death.rank))
    if len(silent) != 1 or not all(suspect.deaths for suspect in suspects):
        return None
    peer, rank = silent[0]
    evidence = [witness.quote, f"rank {rank} alone did not time out: it probably never joined"]
    return _Blame(peer, Candidate(Weight.HINT, witness.candidate.kind, "", evidence, rank=rank))


def _rank_that_finished(witness: _Blame, suspects: list[Suspect]) -> _Blame | None:
    """Blame a worker that must have exited with 0, if just one node has any."""
    found = [(suspect, ranks) for suspect in suspects if (ranks := _ranks_that_finished(suspect))]
    if len(found) != 1:
        return None
    peer, ranks = found[0]
    rank = min(ranks) if len(ranks) == 1 else None
    who = "one of its ranks" if rank is None else f"rank {rank}"
    inference = f"torchrun on {peer.node.name} saw no failure of {who}, and did not stop it: it had probably finished"
    return _Blame(peer, Candidate(Weight.HINT, "left-early", "", [witness.quote, inference], rank=rank))


def _ranks_that_finished(suspect: Suspect) -> set[int]:
    """Return the ranks that no report mentions, if they are more than the workers that torchrun stopped."""
    launcher = suspect.log.launcher
    node = suspect.node
    torchrun_reported = launcher.timestamp and any(death.rank is not None for death in suspect.deaths)
    if not torchrun_reported or node.first_rank is None or not node.nproc:
        return set()
    mentioned = {death.rank for death in launcher.deaths.values()} | {clue.rank for clue in suspect.log.clues}
    unmentioned = set(range(node.first_rank, node.first_rank + node.nproc)) - mentioned
    stopped_without_report = launcher.stopped_pids - launcher.deaths.keys()
    return unmentioned if len(unmentioned) > len(stopped_without_report) else set()


def _explain_hang(ranking: list[_Blame], suspects: list[Suspect]) -> Verdict:
    """Blame the rank whose stack stands out; or else an error from before the job was stopped; or else nobody."""
    dumps = [{**dump, "node": suspect.node.name} for suspect in suspects for dump in suspect.node.stacks or ()]
    groups = stacks.group(dumps)
    evidence = [_describe_group(group) for group in groups[:_MOST_STACK_GROUPS]]
    if groups and groups[0].odd:
        return _hang_with_culprit(groups, evidence, suspects)

    earlier = [blame for blame in ranking if not blame.suspect.came_after_stop(blame.candidate)]
    if earlier and not earlier[0].candidate.doubtful:
        return _verdict(earlier[0], suspects)

    cause = "the job hung, and no rank stands out"
    if len(groups) == 1 and groups[0].own:
        cause = f"the job hung with every rank at {groups[0].own}"
    return Verdict(
        node=suspects[0].node.name,
        rank=None,
        cause=cause,
        evidence=evidence or ["no node wrote any output, and none gave a stack"],
        fix=_FIX_FOR_HANG_WITHOUT_CULPRIT,
        kind="hang",
        blameless=len(suspects) > 1,
    )


def _hang_with_culprit(groups: list[stacks.StackGroup], evidence: list[str], suspects: list[Suspect]) -> Verdict:
    odd, *others = groups
    culprit = min(odd.members, key=lambda member: member.rank or 0)
    where = f"at {odd.own}" if odd.own else f"and gave no stack ({odd.error})"
    cause = f"the job hung: {odd.who} stood {where}"
    if collective := next((group.collective for group in others if group.collective), None):
        cause += f" while the others waited in {collective}"
    return Verdict(
        node=culprit.node,
        rank=culprit.rank,
        cause=cause,
        evidence=evidence,
        fix=BY_KIND["hang"].fix,
        kind="hang",
        victims=[suspect.node.name for suspect in suspects if suspect.node.name != culprit.node],
    )


def _describe_group(group: stacks.StackGroup) -> str:
    place = str(group.own) if group.own else f"no stack: {group.error}"
    if group.collective:
        place += f", waiting in {group.collective}"
    return f"{group.who}: {place}"


def _never_formed(suspects: list[Suspect]) -> Verdict | None:
    """Return a verdict if each node reports a world size of 1, or each has a rank 0 of its own."""
    reports = [(suspect.node.name, suspect.log.world_size) for suspect in suspects if suspect.log.world_size]
    if len(suspects) < 2 or not reports:
        return None
    all_alone = all(world.size == 1 for _, world in reports)
    all_rank_zero = len(reports) > 1 and all(world.is_rank_zero for _, world in reports)
    if not (all_alone or all_rank_zero):
        return None
    signature = BY_KIND["never-formed"]
    return Verdict(
        node=reports[0][0],
        rank=None,
        cause=signature.cause,
        evidence=[shortened(f"{name}: {world.line}", _LONGEST_LINE) for name, world in reports[:3]],
        fix=signature.fix,
        kind=signature.kind,
        everywhere=True,
    )


def _nan_loss(suspects: list[Suspect]) -> Verdict | None:
    for suspect in suspects:
        if nan := suspect.log.nan:
            candidate = Candidate(Weight.HINT, "nan-loss", "", [nan.line], time=nan.time, rank=nan.rank)
            return _verdict(_Blame(suspect, candidate), [suspect])
    return None


def _verdict(blame: _Blame, suspects: list[Suspect]) -> Verdict:
    """Put the chosen explanation into words, and say how the other nodes fared."""
    culprit, candidate = blame
    others = [suspect for suspect in suspects if suspect is not culprit]
    verdict = Verdict(
        node=culprit.node.name,
        rank=None if candidate.only_waited else candidate.rank,
        cause=shortened(candidate.cause, _LONGEST_CAUSE),
        evidence=[shortened(line, _LONGEST_LINE) for line in candidate.evidence] or ["it printed nothing"],
        fix=candidate.wording.fix,
        kind=candidate.kind,
        silent_death=candidate.wording.silent_death,
    )
    if not others:  # a single log may be Ray's, with the errors of many hosts
        if candidate.host and culprit.node.state == "unknown":
            return replace(verdict, node=candidate.host)
        return verdict
    if candidate.weight >= Weight.SYMPTOM and candidate.kind in KINDS_OF_WAITING:  # this node is only a witness
        return replace(verdict, evidence=[f"seen first on {verdict.node}:", *verdict.evidence], blameless=True)

    if candidate.sender not in ("", "launcher"):  # the whole job was ended from outside
        return replace(verdict, blameless=True)

    # Weaker evidence may be the network's doing, which can pass. So only a node's own error counts as shared.
    same_error = []
    if candidate.weight < Weight.HINT:
        same_error = [each for each in others if each.best and _fingerprint(each.best) == _fingerprint(candidate)]
    if len(same_error) == len(others) and candidate.kind not in _KINDS_FROM_OUTSIDE:
        return _on_every_node(verdict)
    return replace(verdict, victims=[each.node.name for each in others if each not in same_error and _is_victim(each)])


def _is_victim(suspect: Suspect) -> bool:
    return suspect.node.state == "stopped" or any(each.weight >= Weight.HINT for each in suspect.candidates)


def _on_every_node(verdict: Verdict) -> Verdict:
    """Reword a verdict for an error that every node had. Signatures are worded for one node."""
    cause = verdict.cause.replace("on this node", "on every node")
    fix = verdict.fix.replace("on this node", "on every node").replace("this node's", "any node's")
    return replace(verdict, cause=cause, fix=fix, everywhere=True)


def _fingerprint(candidate: Candidate) -> tuple[str, str]:
    """Return a key that is equal for the same error on two nodes, whose numbers and addresses may differ."""
    if candidate.kind == "unknown":  # its number is the exit code, which matters
        return candidate.kind, candidate.cause
    return candidate.kind, _NUMBER.sub("", candidate.cause)
