import os

import pytest

from orchestrator.errors import InputError
from orchestrator.inventory.load import load
from orchestrator.inventory.model import Container

TWO = "nodes: [a, b]\n"
LAB = "nodes:\n  gpu[1:2]: {groups: [old]}\n  gpu[3:4]: {groups: new}\n  extra: {spare: true, groups: new}\n"


def test_the_documented_shape_is_read(fixtures):
    cluster = load(fixtures / "native.yml")
    assert [node.name for node in cluster.active] == ["gpu01", "gpu02", "gpu03", "gpu04", "gpu05"]
    assert [node.host for node in cluster.nodes[2:]] == ["10.0.0.13", "10.0.0.14", "gpu05.example", "gpu06"]
    assert [node.hcas for node in cluster.nodes[3:]] == [None, ("mlx5_0", "mlx5_1"), ()]
    assert cluster.nodes[0].env == {"FROM": "job", "OCTAL": "010", "SWITCH": "off", "VERSION": "1.10"}
    assert cluster.job.container == Container("rocm/pytorch:latest", volumes=("/data:/data",))
    assert (cluster.job.hang_timeout, cluster.job.base_dir) == (600, str(fixtures))


@pytest.mark.parametrize(
    "text",
    [
        "nodes: [b2, b1]",
        "nodes: b2 b1",
        "nodes: b[2,1]",
        "- b2\n- b1",
        "nodes:\n- b2: {user: x}\n- b1",
        '{"nodes": {"b2": null, "b1": {}}}',
        "x-common: &common {user: x}\nnodes:\n  b2: *common\n  b1: {<<: *common, port: 2}",
    ],
)
def test_file_order_is_rank_order_in_every_spelling(read, text):
    assert [node.name for node in read(text).nodes] == ["b2", "b1"]


def test_the_command_line_beats_the_node_which_beats_the_job_and_defaults(read):
    text = """
defaults: {workdir: /d, nproc_per_node: 1, env: {A: d, B: d, C: d, D: d}}
nodes:
  a: {workdir: /n, nproc_per_node: 3, env: {C: n, D: n}}
  b:
job: {workdir: /j, nproc_per_node: 2, env: {B: j, C: j, D: j}}
"""
    a, b = read(text, settings=["env.D=c=1", "nproc_per_node=4"]).nodes
    assert (a.env, a.workdir, a.nproc_per_node) == ({"A": "d", "B": "j", "C": "n", "D": "c=1"}, "/n", 4)
    assert (b.env["C"], b.workdir) == ("j", "/j")


@pytest.mark.parametrize(
    ("job", "options", "expected"),
    [
        ("command: [python, a.py, 010, no, '']", {}, {"command": ("python", "a.py", "010", "no", ""), "name": "a"}),
        ("command: x", {"command": ["a | b"]}, {"command": "a | b", "name": "job"}),
        ("command: x", {"command": ["a", "b c"]}, {"command": ("a", "b c")}),
        ("command: x", {"template": "t"}, {"command": None, "template": "t", "name": "t"}),
        ("command: x", {"template": "t", "command": ["--a b"]}, {"command": ("--a b",)}),
        ("template: t, command: --a 'b c'", {"template": "t"}, {"command": ("--a", "b c")}),
        ("template: t, params: {a: 1}", {"template": "u"}, {"params": {}}),
        ("template: t", {"settings": ["template="], "command": ["x"]}, {"template": None, "command": "x"}),
        ("", {"settings": ["command=--a", "template=t"]}, {"command": ("--a",)}),
        (
            "params: {a: 1.10, b: [01]}",
            {"settings": ["params.c=1e-5"]},
            {"params": {"a": "1.10", "b": ["01"], "c": "1e-5"}},
        ),
        ("", {"settings": ["command=[ -f x ] && [ y ]"]}, {"command": "[ -f x ] && [ y ]"}),
        ("", {"settings": ["command=[a, 'b c']", "secrets=A,B"]}, {"command": ("a", "b c"), "secrets": ("A", "B")}),
        ("", {"settings": ["hang_timeout=1h30m", "peer_timeout=off"]}, {"hang_timeout": 5400, "peer_timeout": None}),
        ("restarts: 3, stop_grace: 0", {"settings": ["restarts="]}, {"restarts": 0, "stop_grace": 0}),
        ("container: {image: i}", {"settings": ["container="]}, {"container": None}),
        (
            "container: {image: i, runtime: podman}",
            {"settings": ["container.name=n", "container.args=--a 'b c'", "container.volumes=/a:/a:ro,z"]},
            {"container": Container(None, "n", "podman", ("/a:/a:ro,z",), ("--a", "b c"))},
        ),
        ("command: . env.sh; python -m torch.distributed.run 'my run.py' dir/fit.py", {}, {"name": "fit"}),
        ("command: torchrun -m pkg.train", {}, {"name": "train"}),
    ],
)
def test_the_job_takes_its_keys_from_file_and_command_line(read, job, options, expected):
    found = read(f"{TWO}job: {{{job}}}", **options).job
    assert {key: getattr(found, key) for key in expected} == expected


def test_a_job_file_lies_over_the_inventorys_job_and_each_keeps_its_own_paths(read, write, tmp_path):
    write("job: {command: new.py, env: {B: 2}}", "jobs/one.yml")
    cluster = read(TWO + "job: {template: t, sync: [src/], env: {A: 1}}", job_file="jobs/one.yml")
    assert (cluster.job.command, cluster.job.template) == ("new.py", None)
    assert (cluster.job.sync, cluster.job.base_dir) == ((f"{tmp_path}/src/",), f"{tmp_path}/jobs")
    assert cluster.nodes[0].env == {"A": "1", "B": "2"}


def test_keys_and_local_workdirs_start_at_the_inventory(read, tmp_path):
    text = "nodes:\n  a: {connection: local}\n  b: {connection: local, workdir: w}\n  c: {workdir: w, key: k}"
    a, b, c = read(text + "\n  d: {workdir: ~, key: ~/k}", "lab/i.yml").nodes[:3]
    assert (a.workdir, b.workdir, c.workdir) == (f"{tmp_path}/lab", f"{tmp_path}/lab/w", "w")
    assert c.key == f"{tmp_path}/lab/k"
    assert load("lab/i.yml").nodes[3].key == os.path.expanduser("~/k")


def test_the_inventory_is_sought_in_the_environment_and_then_here(write, monkeypatch):
    with pytest.raises(InputError, match="no inventory"):
        load()
    write(TWO)
    assert load().nodes[0].name == "a"
    monkeypatch.setenv("ORCH_INVENTORY", "c,")
    assert load().nodes[0].name == "c"


@pytest.mark.parametrize("source", ["inventroy.yml", "inventory"])
def test_a_mistyped_file_is_not_taken_for_a_host(write, source):
    write(TWO)
    with pytest.raises(InputError, match="no such file") as caught:
        load(source)
    assert "inventory.yml" in caught.value.fix


@pytest.mark.parametrize(
    ("limit", "active", "spares"),
    [
        ("gpu3,gpu1", "gpu1 gpu3", ""),
        ("gpu[2-3]", "gpu2 gpu3", ""),
        ("new", "gpu3 gpu4", "extra"),
        ("gpu*,!old", "gpu3 gpu4", ""),
        ("!gpu[1,3]", "gpu2 gpu4", "extra"),
        ("all:&new:!gpu3", "gpu4", "extra"),
        ("extra", "extra", ""),
        ("ex*", "extra", ""),
        ("gpu1 extra", "gpu1 extra", ""),
    ],
)
def test_a_limit_keeps_rank_order_and_uses_a_spare_that_it_names(read, limit, active, spares):
    cluster = read(LAB, limit=limit)
    assert [node.name for node in cluster.active] == active.split()
    assert [node.name for node in cluster.spares] == spares.split()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"limit": "olf"}, 'Did you mean "old"'),
        ({"limit": "!gpu9"}, 'matches "gpu9"'),
        ({"limit": "gpu[1-5]"}, 'matches "gpu5"'),
        ({"limit": "!all"}, "leaves no node"),
        ({"limit": ""}, "leaves no node"),
        ({"settings": ["restart=1"]}, 'Did you mean "restarts"'),
        ({"settings": ["restarts"]}, "KEY=VALUE"),
        ({"settings": ["nic=eth0"]}, "a node's key"),
        ({"settings": ["env=A"]}, "env.A=1"),
        ({"settings": ["env.A.B=1"]}, "name of a variable"),
        ({"settings": ["container.runtime=podman"]}, "no image"),
    ],
)
def test_a_mistake_on_the_command_line_names_its_flag(refusal, options, said):
    text = refusal(LAB, **options)
    assert text.startswith(("--limit", "--set")) and said in text


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ("nodes:\n  a:\n    usr: x", 3, 'Did you mean "user"'),
        ("nodes:\n  a: {gpus: 8}", 2, 'Did you mean "nproc_per_node"'),
        ("nodes:\n  a:\n    command: x", 3, "under `job:`"),
        ("hosts: [a]", 1, 'Did you mean "nodes"'),
        ("nodes:\n  a:\n  b:\n  a:", 4, "first given on line 2"),
        ("nodes:\n  g[1:4]:\n  G2:", 3, 'duplicate node "G2", first given on line 2'),
        ("nodes:\n  a:\n  user: x", 3, "indentation"),
        ("nodes:\n  a: 10.0.0.1", 2, "host: ADDRESS"),
        ("nodes:\n  g[1:3]: {host: 'h[1:2]'}", 2, "equally long"),
        ("nodes:\n  g[3:1]:", 2, "backwards"),
        ("nodes:\n  ../a:", 2, "name of a node"),
        ("nodes:\n  a: {host: -oX}", 2, "host name"),
        ("nodes:\n  a: {port: 99999}", 2, "1 to 65535"),
        ("nodes:\n  a: {connection: locl}", 2, 'Did you mean "local"'),
        ("nodes:\n  a: {nic: 10.0.0.0/33}", 2, "CIDR"),
        ("nodes:\n  a: {spare: maybe}", 2, "true or false"),
        ("nodes:\n  a:\n    user:x", 2, "space after the colon"),
        ("nodes:\n\ta:", 2, "tab"),
        ("nodes：\n  a:", 1, "full-width colon"),
        ("nodes:\n  a：", 1, "full-width colon"),
        ("nodes:\n  a:\n    user：x\n    port: 2", 3, "full-width colon"),
        ("nodes:\n\u00a0\u00a0a:", 2, "no-break space"),
        ("nodes: [g[1:2]]", 1, "needs quotes"),
        ("```yaml\nnodes: [a]\n```", 1, "Markdown"),
        ("nodes: [a]\n---\nnodes: [b]", 2, "second YAML document"),
        ("nodes: []", 1, "no nodes"),
        (b"nodes: [a]\njob: {command: caf\xe9}", 2, "UTF-8"),
        (TWO + "job:\n  command: echo a: b", 3, "quotes"),
        (TWO + 'job:\n  command: "x\n  name: y', 3, "quote"),
        (TWO + "job:\n  command: torchrun\u00a0a.py", 3, "no-break space"),
        (TWO + "job:\n  command: \x1b[0m", 3, "control character"),
        (TWO + 'job:\n  env: {A: "\\0"}', 3, "NUL"),
        (TWO + "job:\n  env:\n    A-B: 1", 4, "name of a variable"),
        (TWO + "job:\n  env: {A: x,y}", 3, "a comma cuts env.A"),
        (TWO + "job:\n  params: {a: x,y}", 3, "a comma cuts params.a"),
        (TWO + "job:\n  env: {A: [1]}", 3, "one value"),
        (TWO + "job:\n  name: a/b", 3, "letters"),
        (TWO + "job:\n  hang_timeout: soon", 3, "10m"),
        (TWO + "job:\n  hang_timeout: 0", 3, "off"),
        (TWO + "job:\n  container: {image: a, name: b}", 3, "both"),
        (TWO + "job:\n  command: !!python/name:os.system x", 3, "tag"),
    ],
)
def test_a_mistake_has_its_line_and_a_way_out(refusal, text, line, said):
    message = refusal(text)
    assert message.startswith(f"inventory.yml:{line}: ") and said in message
    assert message.partition("\n")[2]


def test_several_mistakes_are_reported_at_once(refusal):
    message = refusal("defaults: {usr: x}\nnodes:\n  a: {port: x}\n  b: {nics: y}\njob: {comand: z}")
    assert [line.split(":")[1] for line in message.splitlines() if line.startswith("inventory")] == list("1345")


@pytest.mark.parametrize(
    "text",
    [
        TWO + "job: {secrets: [TOKEN=hunter2]}",
        TWO + "job: {secrets: {TOKEN: hunter2}}",
        TWO + "job: {env: [TOKEN=hunter2]}",
        TWO + "defaults: {password: hunter2}",
        TWO + "defaults: {password: 'hunter2}",
        "nodes: ['me:hunter2@a']",
    ],
)
def test_a_message_does_not_repeat_a_secret(refusal, text):
    assert "hunter2" not in refusal(text)
