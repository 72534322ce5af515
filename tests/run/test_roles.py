"""Jobs with several roles on real hosts. The races of their start and end are left to the simulator."""

import os
import re
import signal

import pytest

from tests.run.jobs import PYTHON
from tests.support import VENV_SETUP, hardware, podman, wait_for, wait_until_clean

pytestmark = [pytest.mark.slow, pytest.mark.namespaces]

# It listens at once, but is healthy only once the file `loaded` is there. It answers /double/N with twice N.
SERVER = """
import http.server, os
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if os.path.exists("loaded") else 503)
        self.end_headers()
        if self.path.startswith("/double/"):
            self.wfile.write(str(2 * int(self.path[8:])).encode())
    def log_message(self, *words):
        pass
open("server.pid", "w").write(str(os.getpid()))
print("serving as node", os.environ["NODE_RANK"], "of", os.environ["NNODES"], "in", os.environ["ORCH_ROLE"])
http.server.ThreadingHTTPServer((os.environ["VLLM_HOST_IP"], 8000), Handler).serve_forever()
"""
# The first attempt goes on until its server dies.
TRAINER = """
import os, time, urllib.request, torch, torch.distributed as dist
dist.init_process_group("gloo")
attempt = os.environ["ORCH_ATTEMPT"]
while True:
    url = f"http://{os.environ['ORCH_HOSTS_ROLLOUT']}:8000/double/{dist.get_rank() + 1}"
    total = torch.tensor(int(urllib.request.urlopen(url).read()))
    dist.all_reduce(total)
    print(f"attempt {attempt}: {dist.get_world_size()} ranks got {total.item()}")
    open(f"trained-{attempt}", "w").close()
    if attempt != "1":
        break
    time.sleep(0.1)
dist.destroy_process_group()
"""
ROLLOUT = {"nodes": ["gpu03"], "command": f"{PYTHON} server.py", "ready": {"port": 8000, "path": "/health/"}}
SHOW = "echo $ORCH_ROLE $NODE_RANK/$NNODES $MASTER_ADDR rollout=$ORCH_HOSTS_ROLLOUT trainer=$ORCH_HOSTS_TRAINER"


def with_server(cluster, loaded=True):
    for host in cluster:
        host.write("server.py", SERVER)
        host.write("train.py", TRAINER)
        if loaded:
            host.write("loaded", "")
    return cluster


def job(trainer, rollout=None, **keys):
    roles = {"rollout": {**ROLLOUT, **(rollout or {})}, "trainer": {"needs": ["rollout"], **trainer}}
    return {"roles": roles, "stop_grace": 5, **keys}


def status(cluster, *args):
    return cluster.orch("status", "--json", *args).expect().json()


def places(found):
    return [(node["name"], node["role"], node["state"]) for node in found["nodes"]]


def test_the_nodes_restart_a_trainer_and_its_killed_service_with_no_controller(make_cluster):
    cluster = with_server(make_cluster(3), loaded=False)
    cluster.inventory(job=job({"setup": VENV_SETUP, "command": "torchrun train.py"}, restarts=1))
    up = cluster.spawn("up")
    up.wait_for_output("serving as node 0 of 1 in rollout")
    up.kill()

    wait_for(lambda: "GET /health/ gives 503" in cluster.orch("status").stdout, what="the probe")
    waiting = status(cluster)
    assert places(waiting) == [
        ("gpu01", "trainer", "starting"),
        ("gpu02", "trainer", "starting"),
        ("gpu03", "rollout", "running"),
    ]
    assert (waiting["controller"], waiting["nodes"][0]["note"]) == ("none", "it waits for rollout to get ready")

    cluster["gpu03"].write("loaded", "")
    wait_for(lambda: (cluster["gpu02"].home / "trained-1").exists(), timeout=180, what="the first exchange")
    os.kill(int((cluster["gpu03"].home / "server.pid").read_text()), signal.SIGKILL)
    wait_for(lambda: (cluster["gpu02"].home / "trained-2").exists(), timeout=180, what="the second attempt")
    wait_until_clean(cluster)

    ended = status(cluster)
    assert (ended["state"], ended["attempt"]) == ("succeeded", 2)
    assert {node["state"] for node in ended["nodes"]} == {"succeeded"}
    trainer = cluster.orch("logs", "--role", "trainer").expect().stdout
    assert trainer.count("attempt 2: 2 ranks got 6") == 2 and "serving" not in trainer
    why = cluster.orch("why", "--attempt", "1").output
    assert re.search(r"gpu03.*the service rollout", why) and "gpu[01-02] follows from this" in why


def test_a_spare_takes_a_lost_services_place_and_the_trainer_gets_its_address(make_cluster):
    cluster = with_server(make_cluster(4))
    saving = "mkdir -p out/step-1; echo >out/step-1/done; touch began; [ $ORCH_ATTEMPT = 2 ] || sleep 600"
    trainer = {"command": f"{SHOW} from=${{ORCH_CHECKPOINT##*/}}; {saving}"}
    checkpoints = {"path": "out/step-*", "done": "done"}
    cluster.inventory(
        job=job(trainer, restarts=1, peer_timeout=6, checkpoints=checkpoints),
        nodes=["gpu[01-03]", {"gpu04": {"spare": True}}],
    )
    up = cluster.spawn("up", env={"ORCH_TEST_TIME_SCALE": "0.5"})
    up.wait_for_output("trainer 1/2")
    up.kill()
    wait_for(lambda: status(cluster)["checkpoint"], what="a safe checkpoint")
    assert status(cluster)["spares"] == ["gpu04"]

    cluster["gpu03"].kill()
    cluster.orch("wait", timeout=180).expect()

    first, second, _, spare = (host.address() for host in cluster)
    logs = cluster.orch("logs", "--attempt", "2").stdout
    assert f"trainer 1/2 {first} rollout={spare} trainer={first} {second} from=step-1" in logs
    assert "serving" in cluster.orch("logs", "--node", "gpu04").stdout
    elsewhere = status(cluster.new_controller(), "-i", "gpu[01-04],")
    assert places(elsewhere)[2] == ("gpu04", "rollout", "succeeded")


TEMPLATES = {
    "templates/serve.yml": """\
params: {model: {required: true}}
command: echo {{ model }} at {{ node.service_port }}; python3 server.py
""",
    "templates/learn.yml": """\
params: {model: {required: true}, steps: {type: int, default: 1}}
command: |
  echo {{ model }} {{ steps }} {{ world_size }} via {{ needed_services | map(attribute='address') | list }}
  [ "$ORCH_ATTEMPT" = 2 ] || sleep 600
""",
}


def test_templates_get_the_jobs_parameters_and_the_address_of_a_drained_services_spare(make_cluster):
    cluster = with_server(make_cluster(3))
    for path, text in TEMPLATES.items():
        cluster.write(path, text)
    rollout = {"nodes": ["gpu02"], "command": None, "template": "serve"}
    nodes = ["gpu[01-02]", {"gpu03": {"spare": True}}]
    cluster.inventory(job=job({"template": "learn"}, rollout, params={"model": "m", "steps": 7}), nodes=nodes)
    assert 'no parameter "setps"' in cluster.orch("up", "--set", "params.setps=1").expect(2).stderr

    up = cluster.spawn("up")
    up.wait_for_output(f"m 7 1 via {cluster['gpu02'].address()}")
    cluster.orch("drain", "gpu02", "--now").expect()
    output = up.wait().expect().output

    assert f"m 7 1 via {cluster['gpu03'].address()}" in output and output.count("m at 8000") == 2
    assert output.count("The service rollout is ready.") >= 1
    cluster.orch("report", "--out", "report.html").expect()
    assert "trainer: gpu01; rollout: gpu03" in (cluster.cwd / "report.html").read_text()
    other_python = "roles.rollout.setup=" + VENV_SETUP  # only that one has torch
    findings = cluster.orch("doctor", "--json", "--set", other_python).json()["findings"]
    with_torch = [each["nodes"] for each in findings if each["check"] == "torch" and each["level"] == "ok"]
    assert with_torch == [["gpu02", "rollout@gpu03"]]
    assert not [each for each in findings if each["check"] == "same-torch" and each["level"] == "warn"]


def test_two_roles_share_a_node_on_different_gpus(make_cluster):
    cluster = with_server(make_cluster(2, hardware=hardware.mi300x()))
    gpus = "echo $ORCH_NODE $ORCH_ROLE has $HIP_VISIBLE_DEVICES at $MASTER_PORT"
    rollout = {"nodes": ["gpu01"], "gpus": 2, "command": f"{gpus}; {PYTHON} server.py"}
    cluster.inventory(job=job({"nodes": ["gpu01"], "command": f"{gpus}; sleep 600"}, rollout), defaults={"hcas": []})

    plan = cluster.orch("plan", "--limit", "gpu01").expect().stdout
    assert "Role rollout: 1 node, 2 processes" in plan and "Role trainer: 1 node, 6 processes" in plan
    refused = cluster.orch("up", "--set", "roles.trainer.gpus=7").expect(2).stderr
    assert re.search(r"inventory.*yml:\d+: trainer and rollout share gpu01, where rollout takes 2 GPUs", refused)

    up = cluster.spawn("up", "--limit", "gpu01")
    up.wait_for_output("gpu01 rollout has 0,1 at 295")
    up.wait_for_output("gpu01 trainer has 2,3,4,5,6,7 at 295")
    assert len(set(re.findall(r" at (295\d\d)", up.stdout))) == 2
    assert places(status(cluster)) == [("gpu01", "trainer", "running"), ("gpu01", "rollout", "running")]
    top = cluster.orch("top", "--once").expect().stdout
    assert "trainer" in top and "rollout" in top

    cluster.new_controller().orch("down", "-i", "gpu01,").expect()
    up.wait()
    wait_until_clean(cluster)


def test_a_shared_node_is_drained_in_one_restart_and_a_queued_run_waits_for_its_port(make_cluster):
    cluster = with_server(make_cluster(2))
    trainer = {"nodes": "gpu01", "command": "echo began on $ORCH_NODE; sleep $SECONDS_TO_TRAIN"}
    both = job(trainer, {"nodes": "gpu01"}, env={"SECONDS_TO_TRAIN": 600})
    cluster.inventory(job=both, nodes=["gpu01", {"gpu02": {"spare": True}}])
    first = cluster.spawn("up", "--set", "name=first")
    first.wait_for_output("began on gpu01")
    second = cluster.spawn("up", "--queue", "--limit", "gpu01", "--set", "env.SECONDS_TO_TRAIN=0")
    second.wait_for_output("waits for port 8000 on gpu01")
    cluster.orch("restart", "-d", "first").expect()  # it keeps the port meanwhile
    first.wait()
    wait_for(lambda: status(cluster, "first")["nodes"][0]["state"] == "running", what="the restarted trainer")
    assert "began" not in second.stdout

    drained = cluster.orch("drain", "gpu01", "first", "--now").expect().output

    assert drained.count("is drained") == 1 and drained.count("gpu02 takes the place of gpu01") == 1
    assert "rollout@" not in drained and "is ready" not in drained.partition("gpu02 takes")[0]
    moved = status(cluster, "first")
    assert (moved["attempt"], [node["name"] for node in moved["nodes"]]) == (3, ["gpu02", "gpu02"])
    assert "began on gpu01" in second.wait().expect().stdout
    cluster.orch("down", "first").expect()
    wait_until_clean(cluster)


def test_a_role_has_its_own_container_and_a_detached_run_can_be_restarted_and_repeated(make_cluster):
    cluster = make_cluster(1)
    podman.enable(cluster)
    cluster.write("server.py", SERVER)
    where = "echo $ORCH_ROLE $WHO in [$container]"
    rollout = {"nodes": "gpu01", "container": {"image": podman.IMAGE}, "command": f"{where}; python3 server.py"}
    trainer = {"nodes": "gpu01", "command": where, "env": {"WHO": "own"}}
    cluster.inventory(job=job(trainer, rollout, sync=["server.py"], workdir="rl", env={"WHO": "job"}))

    run = cluster.orch("up", "-d").expect().stdout.strip()  # it leaves though the service is not ready
    restart = cluster.spawn("restart")
    restart.wait_for_output("serving as node 0")
    cluster["gpu01"].write("rl/loaded", "")
    output = restart.wait().expect().stdout
    assert "rollout job in [podman]" in output and "trainer own in []" in output

    again = cluster.orch("up", "--like", run, "--set", "roles.trainer.env.WHO=other").expect().stdout
    assert "rollout job in [podman]" in again and "trainer other in []" in again
    assert cluster["gpu01"].run("podman ps -aq").stdout == ""
    wait_until_clean(cluster)


def test_a_service_that_cannot_serve_fails_before_the_trainer_starts(make_cluster):
    cluster = with_server(make_cluster(3), loaded=False)
    cluster.inventory(job=job({"command": "touch began"}))

    never_ready = cluster.orch("up", "--set", "roles.rollout.ready.timeout=2s").expect(1).stderr
    assert "gpu03: the service rollout did not get ready in 2" in never_ready
    assert "| serving as node 0" in never_ready

    exits = cluster.orch("up", "--set", "roles.rollout.command=echo bye").expect(1).stderr
    assert "gpu03: the service rollout has exited" in exits and "| bye" in exits

    stale = cluster["gpu03"].spawn(f"echo up; exec {PYTHON} -m http.server 8000")
    wait_for(lambda: ":1F40 " in cluster["gpu03"].run("cat /proc/net/tcp /proc/net/tcp6").stdout, what="its port")
    refused = cluster.orch("up").expect(3).stderr
    assert "port 8000, which rollout is to listen on, is already in use" in refused
    stale.kill()
    assert not any((host.home / "began").exists() for host in cluster)
    wait_until_clean(cluster)
