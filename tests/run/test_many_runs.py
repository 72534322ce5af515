"""Old runs that have ended cost one request for all, and yet a restart from another machine is seen."""

import pytest

from benchmarks.speed_runs import folders_of_runs, store_runs
from orchestrator.run.records.settled import NEWEST
from tests.support import Cluster

OLDEST_FAILED = f"{NEWEST + 5:08x}"


@pytest.mark.slow
def test_an_old_run_that_is_restarted_elsewhere_is_listed_and_can_be_stopped():
    with Cluster(1) as cluster:
        inventory = cluster.inventory()
        store_runs(cluster, inventory, NEWEST + 8)
        listed = cluster.orch("runs").expect()
        assert OLDEST_FAILED not in listed.stdout
        assert "--all shows 8 more" in listed.stderr

        for manifest in cluster.sandbox.folder.glob(f"**/runs/{OLDEST_FAILED}/*/1/manifest.json"):
            manifest.write_text(manifest.read_text().replace("exit 1", "sleep 600"))
        elsewhere = cluster.new_controller()
        elsewhere.orch("restart", OLDEST_FAILED, "-d", "-i", elsewhere.inventory()).expect()

        listed = cluster.orch("runs").expect()
        assert listed.stdout.splitlines()[-1].split()[::2][:2] == [OLDEST_FAILED, "running"]
        assert "--all shows 7 more" in listed.stderr
        assert len(cluster.orch("runs", "-i", inventory, "--json").expect().json()["runs"]) == NEWEST + 8
        assert OLDEST_FAILED in cluster.orch("down").expect().output


@pytest.mark.slow
def test_clean_keeps_a_run_that_is_damaged_or_restarted_elsewhere_and_removes_the_others():
    with Cluster(1) as cluster:
        store_runs(cluster, cluster.inventory(), NEWEST + 8)
        cluster.orch("runs").expect()
        damaged = f"{NEWEST + 4:08x}"
        (cluster.orch_home / "runs" / damaged / "cluster.json").write_text("{")
        for manifest in cluster.sandbox.folder.glob(f"**/runs/{OLDEST_FAILED}/*/1/manifest.json"):
            manifest.write_text(manifest.read_text().replace("exit 1", "sleep 600"))
        elsewhere = cluster.new_controller()
        elsewhere.orch("restart", OLDEST_FAILED, "-d", "-i", elsewhere.inventory()).expect()

        done = cluster.orch("clean", "--all", "--json").expect(1).json()
        reasons = {each["run"]: each["reason"] for each in done["kept"]}
        assert "still live" in reasons.pop(OLDEST_FAILED) and "damaged" in reasons.pop(damaged) and not reasons
        for folder in folders_of_runs(cluster).values():
            assert {path.name for path in folder.iterdir()} == {OLDEST_FAILED, damaged}
