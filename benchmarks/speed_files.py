"""The rows about moving files over links that are not slowed: `copy`, `fetch` and `sync`, beside scp and rsync."""

import contextlib
import filecmp
import itertools
import os
import random
import re
import shlex
import shutil
import statistics
import threading
from pathlib import Path

from orchestrator.node.checkpoints.manifests.names import BACKUP_STORE
from orchestrator.node.files.removal import remove_all
from tests.support import Cluster, need
from tests.support.sandbox import require_namespaces

from .speed_bench import MB, Figure, Goal, cpu_seconds, measure

GIB = 1 << 30
SCP = "scp -q -c aes128-gcm@openssh.com"
STEPS_SCRIPT = Path(__file__).with_name("speed_steps.py")
_LOOK_EVERY = 0.025  # seconds


class NodeCpu:
    """Adds up the CPU seconds of all that a host's sshd starts during a `with` block, by watching those processes."""

    def __init__(self, host):
        self._sshd = int((host.folder / "sshd.pid").read_text())
        self._by_pid = {}
        self.megabytes = 0  # the most that one of them has had
        self._is_over = threading.Event()
        self._watcher = threading.Thread(target=self._watch)

    def __enter__(self):
        self._watcher.start()
        return self

    def __exit__(self, *_):
        self._is_over.set()
        self._watcher.join()

    @property
    def seconds(self):
        return sum(self._by_pid.values())

    def _watch(self):
        while not self._is_over.wait(_LOOK_EVERY):
            self._look_below(self._sshd)

    def _look_below(self, parent):
        with contextlib.suppress(OSError):  # it has just ended
            for pid in map(int, Path(f"/proc/{parent}/task/{parent}/children").read_text().split()):
                self._by_pid[pid] = cpu_seconds([pid])
                if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
                    self.megabytes = max(self.megabytes, int(peak[1]) * 1024 / MB)
                self._look_below(pid)


def _write_random(path, nbytes):
    """Write bytes that do not compress, as weights do not, and let them reach the disk before anything is timed."""
    block = os.urandom(1 << 20)
    with path.open("wb") as file:
        for _ in range(nbytes // len(block)):
            file.write(block)
        os.fsync(file.fileno())
    return path


def _use_memory_once(source, scratch):
    """Write and delete a copy, so that each tool then writes into memory that was in use a moment ago.

    A virtual machine takes up to ten times as long over other memory, and that would fall on either tool by chance.
    """
    shutil.copyfile(source, scratch)
    scratch.unlink()


def _large_file_figures(bench, cluster, *, work, commands, source, copies, sender, receiver, must, aim):
    """Time how each tool copies `source` to `copies[tool]`. None, as sender or receiver, is the controller."""

    def take(tool):
        copies[tool].parent.mkdir(parents=True, exist_ok=True)
        _use_memory_once(source, scratch=copies[tool])
        with NodeCpu(cluster[0]) as first, NodeCpu(cluster[1]) as second:
            usage = measure(cluster, commands[tool])
        assert filecmp.cmp(source, copies[tool], shallow=False), f"{tool} did not copy the file"
        copies[tool].unlink()
        cpu = {None: usage.cpu, cluster[0]: first.seconds, cluster[1]: second.seconds}
        return {"time": usage.seconds, "sender": cpu[sender], "receiver": cpu[receiver]}

    gigabytes = source.stat().st_size / 1e9
    taken = bench.rounds(commands, take)
    source.unlink()
    seconds = {tool: [sample["time"] for sample in samples] for tool, samples in taken.items()}
    yield Figure(work, "s", seconds, Goal(must, "scp"), Goal(aim, "scp"))
    for end in ("sender", "receiver"):
        cpu = {tool: [sample[end] / gigabytes for sample in samples] for tool, samples in taken.items()}
        yield Figure(f"{work}: the {end}'s CPU", "s/GB", cpu)


def copy_between(bench):
    """`orch copy` from node to node, beside an scp that the first node runs itself."""
    cluster = bench.cluster(2, "files")
    nbytes = 2 * bench.sizes.weights
    sender, receiver = cluster
    key = shutil.copy(cluster.home / ".ssh/id_ed25519", sender.home / "key")
    sender.write("known", f"{receiver.address()} {receiver.public_key}\n")
    scp = f"{SCP} -i {Path(key).name} -o UserKnownHostsFile=known weights {receiver.address()}:got/"
    yield from _large_file_figures(
        bench,
        cluster,
        work=f"`orch copy` of {nbytes / GIB:.2g} GiB from node to node",
        commands={
            "orch": ["orch", "copy", f"{sender.name}:weights", "got/", "-l", receiver.name, "-i", cluster.inventory()],
            "scp": ["ssh", sender.name, scp],
        },
        source=_write_random(sender.home / "weights", nbytes),
        copies=dict.fromkeys(("orch", "scp"), receiver.home / "got/weights"),
        sender=sender,
        receiver=receiver,
        must=0.7,
        aim=0.4,
    )


def copy_to(bench):
    """`orch copy` from the controller to one node."""
    cluster = bench.cluster(2, "files")
    nbytes = bench.sizes.weights
    host = cluster[0]
    yield from _large_file_figures(
        bench,
        cluster,
        work=f"`orch copy` of {nbytes / GIB:.2g} GiB to a node",
        commands={
            "orch": ["orch", "copy", "weights", "got/", "-l", host.name, "-i", cluster.inventory()],
            "scp": [*SCP.split(), "weights", f"{host.name}:got/"],
        },
        source=_write_random(cluster.cwd / "weights", nbytes),
        copies=dict.fromkeys(("orch", "scp"), host.home / "got/weights"),
        sender=None,
        receiver=host,
        must=1.0,
        aim=0.5,
    )


def fetch(bench):
    """`orch fetch` from one node."""
    cluster = bench.cluster(2, "files")
    nbytes = bench.sizes.weights
    host = cluster[0]
    measure(cluster, ["orch", "up", cluster.inventory(nodes=[host.name], job={"workdir": "~"}), "--", "true"])
    yield from _large_file_figures(
        bench,
        cluster,
        work=f"`orch fetch` of {nbytes / GIB:.2g} GiB",
        commands={
            "orch": ["orch", "fetch", "weights", "--out", "got"],
            "scp": [*SCP.split(), f"{host.name}:weights", "got/"],
        },
        source=_write_random(host.home / "weights", nbytes),
        copies={"orch": cluster.cwd / "got" / host.name / "weights", "scp": cluster.cwd / "got/weights"},
        sender=host,
        receiver=None,
        must=1.0,
        aim=0.5,
    )


def write_project(folder, files, most_lines=130):
    """Write files of text, a hundred to a folder, in lines of 30 bytes. No two are alike, even across projects."""
    chance = random.Random()
    lines = [f"value_{number % 100} = {chance.random()}\n" for number in range(100_000)]
    for number in range(files):
        package = f"{folder}/package{number // 100}"
        if number % 100 == 0:
            os.makedirs(package)
        first = chance.randrange(len(lines) - most_lines)
        text = "".join(lines[first : first + chance.randint(7, most_lines)])
        with open(f"{package}/module{number}.py", "wb", buffering=0) as file:
            file.write(f"number = {number}\n{text}".encode())


def _sync_commands(cluster, project):
    """Return how each tool brings the project to every host, into a folder of its own."""
    inventory = cluster.inventory(job={"sync": f"{project}/", "workdir": f"~/{_copy_of(project, 'orch')}"})
    to_each = f"{need('rsync')} -a {project}/ @:{_copy_of(project, 'rsync')}"
    rsync = f"printf '%s\\n' {' '.join(cluster.names)} | xargs -P 0 -I @ {to_each}"
    return {"orch": ["orch", "up", inventory, "--", "true"], "rsync": ["sh", "-c", rsync]}


def _copy_of(project, tool):
    return f"{tool}-{project.replace('/', '-')}"


def _modules_in(top):
    return [f"{folder}/{name}" for folder, _, names in os.walk(top) for name in names if name.endswith(".py")]


def sync(bench):
    """A whole `orch up -- true` with many small files, new and then unchanged, beside one `rsync -a` for each node."""
    cluster = bench.cluster(2, "files")
    files = bench.sizes.small_files
    numbers = itertools.count()
    sources = cluster.controller.small_disk(cluster.cwd / "sources", "1g")  # either tool would read them from memory
    for host in cluster:  # the cluster would delete them one at a time
        bench.callback(lambda folder: remove_all(_modules_in(folder)), host.home)

    def take(tool):
        # Nothing is deleted between rounds: for a while after that, ext4 is slow to make files.
        round_number = next(numbers) // len(tools)
        project = f"sources/{round_number}"
        count = files if round_number else files // 10  # the first round only warms up
        if not (sources / str(round_number)).exists():
            write_project(sources / str(round_number), count)
        os.sync()
        command = _sync_commands(cluster, project)[tool]
        new = measure(cluster, command).seconds
        for host in cluster:
            assert len(_modules_in(host.home / _copy_of(project, tool))) == count, f"{tool} did not reach {host.name}"
        return new, statistics.median(measure(cluster, command).seconds for _ in range(3))

    tools = ["orch", "rsync"]
    taken = bench.rounds(tools, take, most=2)
    for project in sources.iterdir():
        shutil.rmtree(project)
    for index, kind in enumerate(("new", "unchanged")):
        seconds = {tool: [sample[index] for sample in samples] for tool, samples in taken.items()}
        work = f"`orch up` with {files:,} {kind} small files, 2 hosts"
        yield Figure(work, "s", seconds, Goal(2, "rsync"), Goal(1, "rsync"))


def sync_scale(bench):
    """`orch up` and `orch clean` with nearly ten times the files of `sync`, which is the most that orch takes."""
    require_namespaces("the benchmark")
    few = bench.sizes.small_files
    many = few * 99 // 10
    new = {}
    with Cluster(1) as cluster:
        host = cluster[0]
        for files in (few, many):
            # Both ends are in memory, since a disk can take minutes to delete them. orch's stores are on disk.
            project = f"project{files}"
            source = cluster.controller.small_disk(cluster.cwd / project, "2g")
            write_project(source, files, most_lines=10)
            workdir = host.small_disk(host.home / _copy_of(project, "orch"), "2g")
            command = _sync_commands(cluster, project)["orch"]
            with NodeCpu(host) as node:
                new[files] = measure(cluster, command)
                unchanged = measure(cluster, command)
                (source / "package0/module0.py").write_text("edited")
                edited = measure(cluster, command)
            assert len(_modules_in(workdir)) == files, "orch did not reach the host"
        cleaning = measure(cluster, ["orch", "clean", "--all"])
        assert not any((cluster.orch_home / "code/contents").iterdir()), "orch did not clean its store"

    peer = f"{few:,} files"
    each = {name: [new[files].seconds * 1e6 / files] for name, files in (("orch", many), (peer, few))}
    yield Figure(f"`orch up` with {many:,} new files, for each", "µs", each, Goal(1.2, peer), Goal(1, peer))
    yield Figure(f"`orch up` with {many:,} unchanged files", "s", {"orch": [unchanged.seconds]})
    yield Figure(f"`orch up` with one of {many:,} files edited", "s", {"orch": [edited.seconds]})
    most = max(usage.megabytes for usage in (new[many], unchanged, edited))
    yield Figure(f"Controller memory, {many:,} files", "MB", {"orch": [most]}, Goal(300))
    yield Figure(f"A node's memory, {many:,} files", "MB", {"orch": [node.megabytes]}, Goal(300))
    yield Figure("`orch clean` of those runs", "s", {"orch": [cleaning.seconds]})


def copy_cost(bench):
    """What the copy of a checkpoint costs a training step, while each host's training keeps a core busy."""
    cluster = bench.cluster(2, "files")
    weights = _write_random(cluster.folder / "weights", bench.sizes.weights // 4)
    numbers = itertools.count()

    def take(_):
        workdir = f"steps{next(numbers)}"
        for host in cluster:
            (host.home / workdir).mkdir()
        copies = cluster[1].home / workdir / "out" / BACKUP_STORE / "*/0/step-1"
        job = {
            "command": shlex.join(map(str, ["python3", STEPS_SCRIPT, weights, copies, bench.sizes.idle / 15])),
            "workdir": f"~/{workdir}",
            "checkpoints": {"path": "out/step-*", "done": "done"},
        }
        printed = measure(cluster, ["orch", "up", cluster.inventory(job=job)]).head
        steps = [map(float, pair) for pair in re.findall(rb"before=(\S+) during=(\S+)", printed)]
        assert len(steps) == len(cluster), "a host did not train"
        return [1000 * statistics.mean(by_host) for by_host in zip(*steps, strict=True)]

    taken = bench.rounds(["orch"], take, most=2)["orch"]
    samples = {"orch": [during for _, during in taken], "no copy": [before for before, _ in taken]}
    yield Figure("A training step while a checkpoint is copied", "ms", samples, None, Goal(1.05, "no copy"))


ROWS = (copy_between, copy_to, fetch, sync, sync_scale, copy_cost)
