"""The one explanation of a run: which node failed first, why, the lines that prove it, and the fix."""

import re
from collections.abc import Sequence
from dataclasses import replace

from orchestrator.failures import accusations, stacks
from orchestrator.failures.model import NodeEvidence, Verdict
from orchestrator.failures.signatures import BY_KIND
from orchestrator.failures.suspects import Case, Suspect, Weight
from orchestrator.text import shortened

_LONGEST_CAUSE, _LONGEST_LINE = 200, 400
_WAITING = ("peer-lost", "collective-timeout", "rendezvous-timeout")
_VARYING = re.compile(r"0x[0-9a-f]+|\d+")


def explain(nodes: Sequence[NodeEvidence]) -> Verdict | None:
    """None for a run that is healthy, or that was only told to stop."""
    suspects = [Suspect(node) for node in nodes]
    accused = sorted(
        ((suspect, suspect.best) for suspect in suspects if suspect.best),
        key=lambda pair: (pair[1].strength, pair[0].when),
    )
    if accused and accused[0][1].weight <= Weight.UNEXPLAINED:
        return _verdict(*_at_home(*accused[0], suspects), suspects)
    if any(node.stacks is not None for node in nodes):
        return _hang(suspects, [pair for pair in accused if not pair[0].after_stop(pair[1])])
    if not any(_went_wrong(suspect) for suspect in suspects):
        return _finding(suspects)
    suspect, case = _at_home(*accused[0], suspects)
    waited = [pair for pair in accused if pair[1].weight == Weight.SYMPTOM and not pair[1].doubtful]
    if waited and (case.doubtful or case.weight >= Weight.HINT):  # a time-out means that nobody had died
        suspect, case = waited[0]
    if case.weight >= Weight.SYMPTOM:
        suspect, case = _named_rank(suspect, case, suspects) or _absent_peer(suspect, case, suspects)
    return _verdict(suspect, case, suspects)


def _at_home(witness: Suspect, case: Case, suspects: list[Suspect]) -> tuple[Suspect, Case]:
    """A rank's error may be passed on and printed by the ranks of other nodes."""
    homes = [each for each in suspects if case.relayed and case.rank is not None and each.has_rank(case.rank)]
    return homes[0] if len(homes) == 1 else witness, case


def _went_wrong(suspect: Suspect) -> bool:
    if suspect.node.state == "stopped":
        return bool(suspect.deaths) and any(not suspect.after_stop(case) for case in suspect.cases)
    if suspect.node.state == "running":
        return bool(suspect.deaths and suspect.cases)
    return any(not case.doubtful or suspect.node.state == "failed" for case in suspect.cases)


def _named_rank(witness: Suspect, case: Case, suspects: list[Suspect]) -> tuple[Suspect, Case] | None:
    """The rank that reports a time-out is the one that waited. Its words, or all ranks' together, may say for whom."""
    found = accusations.accused([each.clues.testimony for each in suspects]) if case.kind in _WAITING else None
    if not found:
        return None
    evidence = list(dict.fromkeys([*([] if found.mismatch else [case.detail]), *found.lines]))
    known = BY_KIND["collective-mismatch"] if found.mismatch else case.known
    if not found.ranks:
        return witness, Case(Weight.SYMPTOM, known.kind, "", evidence)
    rank, who = found.ranks[0], f"rank{'s' * (len(found.ranks) > 1)} {', '.join(map(str, found.ranks[:8]))}"
    if known.kind == "peer-lost":
        known = known._replace(cause=f"{who} went away before it joined the others, and no log says why")
    elif "rank 0" not in known.cause:
        known = known._replace(
            cause=f"{known.cause}: {who} {'called another' if found.mismatch else 'did not join it'}"
        )
    homes = [each for each in suspects if each.has_rank(rank)]
    homes = homes or [each for each in suspects if not each.clues.testimony.ranks or len(suspects) == 1]
    weight = Weight.HINT if len(homes) == 1 else Weight.SYMPTOM
    return homes[0] if len(homes) == 1 else witness, Case(weight, known.kind, "", evidence, rank=rank, signature=known)


def _absent_peer(witness: Suspect, case: Case, suspects: list[Suspect]) -> tuple[Suspect, Case]:
    """Every error points elsewhere. If one node alone complains of nothing, they point at it."""
    if case.kind not in (*_WAITING, "rdma-retry-exceeded"):
        return witness, case
    if case.weight == Weight.SYMPTOM and case.kind in _WAITING:
        case = replace(case, rank=None)
    if case.kind == "collective-timeout" and (absent := _absent_rank(witness, case, suspects)):
        return absent
    quiet = [each for each in suspects if all(one.weight < Weight.CONNECTION for one in each.cases)]
    finished = [each for each in quiet if each.node.state == "succeeded"]
    named = [each for each in quiet if each.is_named_in(case.detail)]
    if case.kind == "rdma-retry-exceeded":
        quiet, finished = named, []
    if case.kind == "peer-lost" and not (finished or named) and (gone := _finished_rank(witness, case, suspects)):
        return gone
    candidates = finished or named or quiet
    if not finished and len(candidates) != 1:
        return witness, case
    peer = min(candidates, key=lambda each: (each not in named, each.node.ended or 0))
    evidence = [f"{witness.node.name}: {case.detail}"]
    if finished:
        return peer, Case(Weight.HINT, "left-early", "", evidence)
    proof = f"{peer.node.name} alone reported no error, so it is probably the one that did not answer"
    address = f"that peer is {peer.node.name}, which reported no error"
    return peer, Case(Weight.HINT, case.kind, "", [*evidence, address if named else proof], signature=case.signature)


def _absent_rank(witness: Suspect, case: Case, suspects: list[Suspect]) -> tuple[Suspect, Case] | None:
    """Ranks timed out on every node, and torchrun had to stop just one that had not."""
    silent = [
        (each, death.rank)
        for each in suspects
        for death in each.clues.launcher.deaths.values()
        if death not in each.deaths and all(one.rank != death.rank for one in each.cases)
    ]
    if len(silent) != 1 or not all(each.deaths for each in suspects):
        return None
    peer, rank = silent[0]
    evidence = [f"{witness.node.name}: {case.detail}", f"rank {rank} alone did not time out: it probably never joined"]
    return peer, Case(Weight.HINT, case.kind, "", evidence, rank=rank)


def _finished_rank(witness: Suspect, case: Case, suspects: list[Suspect]) -> tuple[Suspect, Case] | None:
    """On just one node, torchrun neither saw some worker fail nor had to stop it, so that one had exited with 0."""
    found = []
    for each in suspects:
        launcher, first, nproc = each.clues.launcher, each.node.first_rank, each.node.nproc
        reported = launcher.stamp and any(death.rank is not None for death in each.deaths)
        if reported and first is not None and nproc:
            heard = {death.rank for death in launcher.deaths.values()} | {clue.rank for clue in each.clues.found}
            missing = set(range(first, first + nproc)) - heard
            if len(missing) > len(launcher.closed - launcher.deaths.keys()):
                found.append((each, missing))
    if len(found) != 1:
        return None
    peer, missing = found[0]
    rank = min(missing) if len(missing) == 1 else None
    who = "one of its ranks" if rank is None else f"rank {rank}"
    proof = f"torchrun on {peer.node.name} saw no failure of {who}, and did not stop it: it had probably finished"
    return peer, Case(Weight.HINT, "left-early", "", [f"{witness.node.name}: {case.detail}", proof], rank=rank)


def _hang(suspects: list[Suspect], earlier: list[tuple[Suspect, Case]]) -> Verdict:
    dumps = [{**dump, "node": each.node.name} for each in suspects for dump in each.node.stacks or ()]
    groups = stacks.group(dumps)
    evidence = [_standing(group) for group in groups[:4]] or ["no node wrote any output, and none gave a stack"]
    stood_out = bool(groups and groups[0].odd)
    if stood_out:
        odd = groups[0]
        node, rank, _ = min(odd.members, key=lambda member: member.rank or 0)
        where = f"at {odd.own}" if odd.own else f"and gave no stack ({odd.error})"
        waits = next((f" while the others waited in {each.collective}" for each in groups[1:] if each.collective), "")
        cause = f"the job hung: {odd.who} stood {where}{waits}"
    elif earlier and not earlier[0][1].doubtful:
        return _verdict(*earlier[0], suspects)
    else:
        node, rank = suspects[0].node.name, None
        alike = len(groups) == 1 and groups[0].own
        cause = f"the job hung with every rank at {alike}" if alike else "the job hung, and no rank stands out"
    victims = [each.node.name for each in suspects if each.node.name != node and stood_out]
    fix = BY_KIND["hang"].fix if stood_out else _HANG_WITHOUT_CULPRIT
    return Verdict(node, rank, cause, evidence, fix, "hang", victims, blameless=not stood_out and len(suspects) > 1)


_HANG_WITHOUT_CULPRIT = (
    "If the pause is normal, raise `hang_timeout`. If all ranks wait in one collective, check the fabric with "
    "`orch doctor` and `orch rccl-bench`."
)


def _standing(group: stacks.StackGroup) -> str:
    place = str(group.own) if group.own else f"no stack: {group.error}"
    return f"{group.who}: {place}" + (f", waiting in {group.collective}" if group.collective else "")


def _finding(suspects: list[Suspect]) -> Verdict | None:
    """What is wrong with a run in which nothing failed."""
    claims = [(each, each.clues.world) for each in suspects if each.clues.world]
    alone = all(claim.size == 1 for _, claim in claims) or (len(claims) > 1 and all(claim.leads for _, claim in claims))
    if len(suspects) > 1 and claims and alone:
        evidence = [shortened(f"{each.node.name}: {claim.line}", _LONGEST_LINE) for each, claim in claims[:3]]
        known = BY_KIND["never-formed"]
        return Verdict(claims[0][0].node.name, None, known.cause, evidence, known.fix, known.kind, [], True)
    for suspect in suspects:
        if nan := suspect.clues.nan:
            return _verdict(suspect, Case(Weight.HINT, "nan-loss", "", [nan.line], nan.time, nan.rank), [suspect])
    return None


def _verdict(culprit: Suspect, case: Case, suspects: list[Suspect]) -> Verdict:
    others = [each for each in suspects if each is not culprit]
    alike = [each for each in others if each.best and _essence(each.best) == _essence(case)]
    everywhere = bool(others) and len(alike) == len(others) and case.kind not in ("node-lost", "killed", "terminated")
    victims = [
        each.node.name
        for each in others
        if (each not in alike or case.weight >= Weight.HINT)
        and (each.node.state == "stopped" or any(one.weight >= Weight.HINT for one in each.cases))
    ]
    evidence = [shortened(line, _LONGEST_LINE) for line in case.evidence] or ["it printed nothing"]
    cause, fix = shortened(case.cause, _LONGEST_CAUSE), case.known.fix
    everywhere = everywhere and case.weight < Weight.HINT  # what the network did may pass
    if everywhere:
        cause = cause.replace("on this node", "on every node")
        fix = fix.replace("on this node", "on every node").replace("this node's", "any node's")
    if others and case.weight >= Weight.SYMPTOM and case.kind in _WAITING:  # it is a witness, and no more
        evidence.insert(0, f"seen first on {culprit.node.name}:")
        return Verdict(culprit.node.name, case.rank, cause, evidence, fix, case.kind, blameless=True)
    name = case.host if case.host and not others and culprit.node.state == "unknown" else culprit.node.name
    return Verdict(name, case.rank, cause, evidence, fix, case.kind, victims, everywhere)


def _essence(case: Case) -> tuple[str, str]:
    return case.kind, case.cause if case.kind == "unknown" else _VARYING.sub("", case.cause)
