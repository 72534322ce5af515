"""The row about a controller and nodes that have thousands of runs on record."""

import json
import os
import time

from tests.support import Cluster
from tests.support.sandbox import require_namespaces

from .speed_bench import Figure, Goal, measure

FAILS_EVERY = 5  # runs
LOG = 'for step in $(seq 100); do echo "step $step/100 loss 0.5"; done'


def copy_run(model, ages):
    """Copy the folder of a run, on a controller or on a node. `ages` has each copy's id, and how much older it is."""
    paths = sorted(path.relative_to(model) for path in model.rglob("*"))
    folders = [f"/{path}" for path in paths if (model / path).is_dir()]
    contents = {f"/{path}": (model / path).read_bytes() for path in paths if (model / path).is_file()}
    record = json.loads(contents.get("/run.json", "{}"))
    for new_id, seconds in ages.items():
        top = f"{model.parent}/{new_id}"
        for folder in ("", *folders):
            os.mkdir(top + folder)
        if record:
            contents["/run.json"] = json.dumps({**record, "created": record["created"] - seconds}).encode()
        for path, data in contents.items():
            with open(top + path, "wb", buffering=0) as file:
                file.write(data.replace(model.name.encode(), new_id.encode()))
        os.utime(top, (time.time() - seconds,) * 2)


def folders_of_runs(cluster):
    return {cluster.controller: cluster.orch_home / "runs"} | {
        host: host.home / ".local/state/orch-node/runs" for host in cluster
    }


def store_runs(cluster, inventory, count):
    """Make a run that succeeds and one that fails, and copy them until there are `count`. Returns the first's id."""
    cluster.orch("up", inventory, "--", LOG).expect()
    cluster.orch("up", inventory, "--", f"{LOG}; exit 1").expect(1)
    failed, succeeded = (each["run"] for each in cluster.orch("runs", "--json").expect().json()["runs"])
    failed_ages = {}
    succeeded_ages = {}
    for number in range(count - 2):
        ages = succeeded_ages if number % FAILS_EVERY else failed_ages
        ages[f"{number:08x}"] = 60 * (number + 1)
    for machine, folder in folders_of_runs(cluster).items():
        copy_run(machine.path(folder) / failed, failed_ages)
        copy_run(machine.path(folder) / succeeded, succeeded_ages)
    return succeeded


def many_runs(bench):
    """The commands that find or list runs, with thousands of them stored. Every fifth has failed."""
    require_namespaces("the benchmark")
    count = bench.sizes.stored_runs
    with Cluster(2) as cluster:
        for machine, folder in folders_of_runs(cluster).items():
            machine.small_disk(folder, "1g")  # a disk takes minutes to make and to delete them all
        inventory = cluster.inventory(job={"name": "train"})
        run = store_runs(cluster, inventory, count)
        commands = {
            "`orch runs`": ["orch", "runs"],
            "`orch runs --all`": ["orch", "runs", "--all"],
            "`orch runs -i`": ["orch", "runs", "-i", inventory],
            "`orch status`": ["orch", "status"],
            "`orch status NAME`": ["orch", "status", "train"],
            "`orch clean`, where none is old enough,": ["orch", "clean"],
            "`orch logs RUN`": ["orch", "logs", run],
            "`orch diff RUN RUN`": ["orch", "diff", run, f"{1:08x}"],
        }
        measure(cluster, ["orch", "runs"])  # the first look finds out which runs have ended for good
        taken = {work: [measure(cluster, command)] for work, command in commands.items()}
        assert taken["`orch runs --all`"][0].lines == count + 1, "orch did not list every run"
        taken["`orch up`"] = [measure(cluster, ["orch", "up", inventory, "--", "true"])]
        taken["`orch clean RUN`"] = [measure(cluster, ["orch", "clean", run])]
        taken["`orch clean --all`"] = [measure(cluster, ["orch", "clean", "--all"])]
        for machine, folder in folders_of_runs(cluster).items():
            assert not os.listdir(machine.path(folder)), f"orch left runs on {machine.name}"
    for work, usages in taken.items():
        yield Figure(f"{work} with {count:,} stored runs", "s", {"orch": [usage.seconds for usage in usages]})
    most = max(usage.megabytes for usages in taken.values() for usage in usages)
    yield Figure(f"The most memory of a command with {count:,} stored runs", "MB", {"orch": [most]}, Goal(300))
