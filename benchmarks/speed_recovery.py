"""The rows about moving data and restarting."""

import filecmp
import json
import re
import shutil
import time

from tests.support import Cluster, need, wait_for
from tests.support.sandbox import require_namespaces

from .speed_bench import MB, Figure, Goal, measure
from .week import launchers

RATE = "40mbit"
RSYNC_SHARE = 16  # rsync gets this much less of the file, since it takes a turn for each host
PATIENCE = 300  # seconds, for a job to save or to start


def _shaped(bench):
    cluster = bench.cluster(bench.sizes.receivers, "shaped")
    cluster.controller.shape(RATE, "mgmt")
    for host in cluster:
        for network in host.links:
            host.shape(RATE, network)
    return cluster


def copy(bench):
    """A large file to many hosts against one, with every link shaped to one rate."""
    cluster = _shaped(bench)
    size = bench.sizes.big_file
    sizes = {"orch": size, "rsync": size // RSYNC_SHARE}
    for tool, nbytes in sizes.items():  # never in this process, whose peak memory its children would report as theirs
        cluster.run(["sh", "-c", f"head -c {nbytes} /dev/urandom >{tool}"]).expect()

    def take(way):
        tool, hosts = way
        names = cluster.names[:hosts]
        rsync = f"printf '%s\\n' {' '.join(names)} | xargs -P 0 -I @ {need('rsync')} rsync @:got/"
        argv = ["orch", "copy", "orch", "got/", "-i", cluster.inventory(nodes=names)]
        seconds = measure(cluster, argv if tool == "orch" else ["sh", "-c", rsync]).seconds
        for host in cluster[:hosts]:
            assert filecmp.cmp(host.home / "got" / tool, cluster.cwd / tool, shallow=False), (
                f"{tool} did not reach {host.name}"
            )
            shutil.rmtree(host.home / "got")
        return seconds

    many = len(cluster)
    taken = bench.rounds([(tool, hosts) for tool in sizes for hosts in (1, many)], take, most=1)
    samples = {"orch": taken["orch", many], "one host": taken["orch", 1]}
    work = f"`orch copy` of {size // MB} MB to {many} hosts, links at {RATE}"
    yield Figure(work, "s", samples, Goal(1.15, "one host"), Goal(1.1, "one host"))
    for hosts in (1, many):
        rates = {tool: [sizes[tool] / MB / seconds for seconds in taken[tool, hosts]] for tool in sizes}
        yield Figure(f"The rate at which each of {hosts} gets the file", "MB/s", rates)


def restart(bench):
    """Time a restart with no controller, from the failure to the last start of the next attempt."""
    cluster = bench.cluster(3)
    script = """date +started=%s.%N; [ $ORCH_ATTEMPT = 1 ] || exit 0
        mkdir -p out/step-1; touch out/step-1/done; [ $NODE_RANK = 1 ] || exec sleep 600
        until rm fail 2>&-; do sleep 0.1; done; date +failed=%s.%N; exit 1"""
    job = {"command": script, "restarts": 1, "checkpoints": {"path": "out/step-*", "done": "done"}}

    def take(_):
        up = cluster.spawn("up", cluster.inventory(job=job))
        up.wait_for_output("started=", count=len(cluster))
        up.kill()
        cluster[1].write("fail", "")
        wait_for(lambda: not cluster.processes())
        log = cluster.orch("logs").expect().stdout
        starts = [float(moment) for moment in re.findall(r"started=(\S+)", log)]
        assert len(starts) == 2 * len(cluster), f"no restart:\n{log}"
        return max(starts) - float(re.search(r"failed=(\S+)", log)[1])

    yield Figure("A first restart with no controller, 3 hosts", "s", bench.rounds(["orch"], take), Goal(3))


def recovery(bench):
    """Time a crash until the next step, with a large checkpoint, beside torchrun on shared storage.

    Rank 0 saves, and both ranks load. Without a spare, rank 1 holds the copy. With one, rank 1 must fetch it first.
    """
    require_namespaces("the benchmark")
    size = bench.sizes.checkpoint
    peer = "torchrun --max-restarts"
    theirs = _recoveries(launchers.torchrun, size, crashes=bench.repeat)
    ours = _recoveries(launchers.orch, size, crashes=bench.repeat)
    work = f"From a crash to the next step, with a checkpoint of {size >> 20:,} MiB"
    yield Figure(work, "s", {"orch": ours, peer: theirs}, Goal(1.2, peer), Goal(1.0, peer))
    ours = _recoveries(launchers.orch, size, crashes=1, spares=1)
    yield Figure("The same, where a rank must first fetch the checkpoint", "s", {"orch": ours, peer: theirs})


def _recoveries(launcher, size, crashes, spares=0):
    """Have the job save and then crash, again and again. Returns the seconds from each crash to the next step's end."""
    with Cluster(launchers.MEMBERS + spares) as cluster:
        notes = cluster.sandbox.folder / "notes"
        notes.mkdir()
        (notes / "steps").touch()
        launcher(cluster, notes, steps=10**6, timeout=PATIENCE, ballast=size)
        _first_step_after(0, notes)
        seconds = []
        for _ in range(crashes):
            step = _save(launcher, cluster, notes)
            crashed = time.time()
            (notes / "crash-1").touch()
            note = _first_step_after(crashed, notes)
            assert note["step"] == step + 1, f"it saved step {step}, and went on with step {note['step']}"
            seconds.append(note["ended"] - crashed)
        return seconds


def _first_step_after(moment, notes):
    """Wait for a start of the job that is later than `moment`, and return the note of its first step."""

    def find():
        whole_lines = (notes / "steps").read_text().split("\n")[:-1]
        return next((note for note in map(json.loads, whole_lines) if note["launch"] > moment), None)

    return wait_for(find, PATIENCE, "a training step")


def _save(launcher, cluster, notes):
    """Have the job save, wait until the save would outlast a node, and return its step."""
    output = cluster[0].home / "week/output" if launcher is launchers.orch else notes / "output"
    earlier = set(output.glob("step-*/done"))
    (notes / "save").touch()
    (done,) = wait_for(lambda: set(output.glob("step-*/done")) - earlier, PATIENCE, "the save")

    def is_safe():
        time.sleep(1)  # or else the asking takes one of the cores from the copy
        checkpoint = cluster.orch("status", "--json").expect().json()["checkpoint"]
        return checkpoint and checkpoint["path"].endswith(done.parent.name)

    if launcher is launchers.orch:
        wait_for(is_safe, PATIENCE, "the copy")
    return int(done.parent.name.removeprefix("step-"))
