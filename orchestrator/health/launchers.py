"""Finds launchers that log in to every host by themselves, such as `mpirun --hostfile`.

orch runs the command on every node, so each node would start the whole job, and every rank would run several times.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.errors import InputError
from orchestrator.events import Reporter
from orchestrator.health.model import FAIL, WARN, Answer, Answers
from orchestrator.inventory.model import Job
from orchestrator.shell_text import simple_commands
from orchestrator.transfer import sync

# Open MPI's, and then those that only MPICH's Hydra has.
_MPI_FLAGS = (
    *("H", "host", "hostfile", "machinefile", "default-hostfile"),
    *("f", "hosts", "hostlist", "machine", "machines", "machinelist"),
)
# Each launcher's flags that name hosts, without their dashes.
_HOST_FLAGS = {
    "deepspeed": ("hostfile", "H"),
    "ds": ("hostfile", "H"),
    "accelerate": ("deepspeed-hostfile", "mpirun-hostfile"),
    "mpirun": _MPI_FLAGS,
    "mpiexec": _MPI_FLAGS,
    "orterun": _MPI_FLAGS,
    "prterun": _MPI_FLAGS,
    "oshrun": _MPI_FLAGS,
    "horovodrun": ("hostfile", "hosts", "H", "host-discovery-script"),
    "colossalai": ("hostfile", "host", "H"),
    "pdsh": ("w", "a", "A", "g", "j", "P"),
    "clush": ("w", "a", "all", "g", "group", "hostfile", "machinefile"),
    "pssh": ("h", "H", "hosts", "host"),
    "parallel-ssh": ("h", "H", "hosts", "host"),
}
# The launchers' flags that take no value, so that the word after one is the user's program.
_SWITCHES = re.compile(
    r"allow-run-as-root|(no)?oversubscribe|(tag|timestamp)-output|report-bindings|display-.*|merge-stderr-to-stdout|"
    r"by(core|node|slot)|bind-to-(core|socket)|pernode|nolocal|noprefix|use-hwthread-cpus|q|quiet|v|verbose|"
    r"g?env(all|none)|prepend-rank|print-all-exitcodes|(enable|disable)-.*|module|no-python|no-local-rank"
)
# pdsh and clush take short flags in one word, as in `-bw gpu[1-4]` and `-wgpu1`.
_JOINED_SHORT_FLAGS = re.compile(r"-[bBLNSqv]*([waAg])(.*)")
_FLAGS_WITH_TWO_VALUES = ("mca", "gmca", "prtemca", "genv", "env")
_BEFORE_A_PROGRAM = re.compile(r"\w+=.*|exec|env|time|nohup|sudo|uv|run|then|do|else|[({]|python[\d.]*|-.*", re.DOTALL)
_USERS_PROGRAM = re.compile(r"(.*/)?(python[\d.]*|bash|sh|torchrun)|.*\.(py|sh)")
_THIS_HOST = re.compile(r"(localhost|127\.0\.0\.1|\$\(?hostname.*|\$\{?HOSTNAME\}?)(:[\d,]+)?|/dev/null|none|", re.I)
_TELLS_NODES_APART = re.compile(r"(\[|\(\(|\btest |\bcase ).*(RANK|hostname|HOSTNAME|ORCH_NODE)")
_LARGEST_SCRIPT = 1 << 20


@dataclass(frozen=True)
class _Launch:
    program: str
    flag: str  # as it was typed; empty where no flag names hosts
    hosts: str


def check(job: Job, nnodes: int, reporter: Reporter) -> None:
    """Refuses a job in which every node would surely start all the ranks, and warns where it only may."""
    for doubt in doubts(job, nnodes):
        if doubt.level == FAIL:
            raise InputError(doubt.message, doubt.fix)
        reporter.warn(doubt.message, doubt.fix)


def doubts(job: Job, nnodes: int) -> Answers:
    """Looks at the command, and at the shell scripts that it runs if `sync` brings them from here."""
    if nnodes < 2 or job.template or not job.command:
        return
    texts = {"the command": job.command, **dict(_synced_scripts(job))}
    everything = "\n".join(text if isinstance(text, str) else " ".join(text) for text in texts.values())
    everything = re.sub(r"(?m)^\s*#.*", "", f"{job.setup or ''}\n{everything}")
    if _TELLS_NODES_APART.search(everything):
        return
    has_conditions = bool(re.search(r"\b(if|case|test)\s|\[ ", everything))
    for place, text in texts.items():
        for launch in _launches(simple_commands(text)):
            if not launch.flag:
                message = f"{place} runs deepspeed without --no_ssh, so the {nnodes} nodes would not train together"
                yield Answer(WARN, message, _fix(launch.program))
                continue
            message = (
                f"{place} runs `{launch.program} {launch.flag}`, which logs in to the hosts by itself. "
                f"orch runs it on each node, so every rank would start {nnodes} times"
            )
            may_differ_by_node = "$" in launch.hosts or bool(re.search(rf">\s*{re.escape(launch.hosts)}", everything))
            level = WARN if has_conditions or may_differ_by_node else FAIL
            yield Answer(level, message, _fix(launch.program))


def _fix(program: str) -> str:
    if program in ("deepspeed", "ds"):
        return "Let orch start the ranks: orch up --template deepspeed -- train.py"
    if program == "accelerate":
        return "Let orch start the ranks: orch up --template accelerate -- train.py"
    once = f"To start it on the first node only, write: test $NODE_RANK != 0 || {program} …"
    if program == "colossalai":
        return f"Write `torchrun train.py`, which orch connects across the nodes. {once}"
    if program in ("pdsh", "clush", "pssh", "parallel-ssh"):
        return f"Leave {program} out, and give orch the command that it runs. {once}"
    return once


def _synced_scripts(job: Job) -> Iterator[tuple[str, str]]:
    """Yields the name and the text of each shell script that the command runs, and that `sync` brings from here."""
    scripts = [word for words in simple_commands(job.command) for word in words[:3] if word.endswith(".sh")]
    folders = [os.path.join(job.base_dir, os.path.expanduser(path)) for path in (*job.sync, ".")]
    for script in scripts:
        if not sync.brings(job, script):
            continue
        for place in (os.path.join(folder, script) for folder in folders):
            if os.path.isfile(place) and os.access(place, os.R_OK):
                with open(place, encoding="utf-8", errors="replace") as file:
                    yield script, file.read(_LARGEST_SCRIPT)
                break


def _launches(commands: list[list[str]]) -> Iterator[_Launch]:
    for words in commands:
        while words and _BEFORE_A_PROGRAM.fullmatch(words[0]):
            words = words[1:]
        if not words:
            continue
        program = os.path.basename(words[0]).partition(".")[0]  # as in mpiexec.hydra and deepspeed.launcher.runner
        if program in ("bash", "sh") and words[2:] and re.fullmatch(r"-\w*c", words[1]):
            yield from _launches(simple_commands(words[2]))
        elif program in _HOST_FLAGS and not words[0].endswith((".sh", ".py", ".launch")):
            arguments = _split_short_flags(words[1:]) if program in ("pdsh", "clush") else words[1:]
            yield from _launch(program, _own_flags(arguments))


def _split_short_flags(words: list[str]) -> list[str]:
    split = []
    for word in words:
        if joined := _JOINED_SHORT_FLAGS.fullmatch(word):
            flag, value = joined.groups()
            split.append(f"-{flag}={value}" if value else f"-{flag}")
        else:
            split.append(word)
    return split


def _launch(program: str, flags: dict[str, str]) -> Iterator[_Launch]:
    values = {flag.lstrip("-").replace("_", "-"): value for flag, value in flags.items()}
    stays_on_this_node = (
        "no-ssh" in values
        or values.get("num-nodes") == "1"
        or values.get("deepspeed-multinode-launcher") in ("standard", "nossh")
        or (values.get("num-machines") == "1" and "mpirun-hostfile" not in values)
        or values.get("include", values.get("i", "")).startswith("localhost")
    )
    if stays_on_this_node:
        return
    named = [flag for flag in flags if flag.lstrip("-").replace("_", "-") in _HOST_FLAGS[program]]
    if flags.get("-f", "").isdecimal():  # no host file, but a flag of a program such as all_reduce_perf
        named = [flag for flag in named if flag != "-f"]
    if named and (named[0] in ("-a", "-A", "--all") or not _THIS_HOST.fullmatch(flags[named[0]])):
        yield _Launch(program, flag=named[0], hosts=flags[named[0]])
    elif not named and program == "deepspeed" and not values.keys() & {"help", "h"}:
        yield _Launch(program, flag="", hosts="")


def _own_flags(words: list[str]) -> dict[str, str]:
    """Returns a launcher's flags, each with the word after it. They end at the user's program."""
    flags = {}
    room_for_values = 1  # for a subcommand, as in `colossalai run`
    for word, following in itertools.pairwise([*words, ""]):
        if word.startswith("-"):
            name, equals, value = word.partition("=")
            flags[name] = value if equals or following.startswith("-") else following
            if equals or _SWITCHES.fullmatch(name.lstrip("-").replace("_", "-")):
                room_for_values = 0
            else:
                room_for_values = 2 if name.lstrip("-") in _FLAGS_WITH_TWO_VALUES else 1
        elif not room_for_values or _USERS_PROGRAM.fullmatch(word):
            break
        else:
            room_for_values -= 1
    return flags
