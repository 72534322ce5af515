"""The host lists of SkyPilot, dstack and ROCm CVS."""

import getpass
import json

import pytest

SKYPILOT = """
lab:
  user: ada
  identity_file: /keys/lab
  hosts:
    - a.example
    - {ip: b.example, user: bob, password: hunter2}
box:
  hosts: [c.example]
"""
DSTACK = """
type: fleet
name: lab
placement: cluster
ssh_config:
  user: ada
  identity_file: /keys/lab
  network: 10.0.0.0/24
  proxy_jump: {hostname: gate.example, user: guard, port: 2200, identity_file: /keys/gate}
  hosts:
    - a.example
    - {hostname: b.example, port: 2222, user: bob, blocks: auto}
"""


def logins(cluster):
    return [(node.host, node.user, node.port, node.key) for node in cluster.nodes]


def test_skypilot_pools_are_groups(read):
    cluster = read(SKYPILOT)
    assert logins(cluster) == [
        ("a.example", "ada", None, "/keys/lab"),
        ("b.example", "bob", None, "/keys/lab"),
        ("c.example", None, None, None),
    ]
    assert "password is left out" in cluster.notes[0] and "hunter2" not in repr(cluster)
    assert [node.name for node in read(SKYPILOT, limit="box").nodes] == ["c.example"]


def test_a_dstack_fleet_gives_logins_a_jump_host_and_a_network(read):
    cluster = read(DSTACK)
    assert logins(cluster) == [("a.example", "ada", None, "/keys/lab"), ("b.example", "bob", 2222, "/keys/lab")]
    assert {(node.jump, node.nic) for node in cluster.nodes} == {("guard@gate.example:2200", ("10.0.0.0/24",))}
    assert "identity_file is left out" in cluster.notes[0]


def test_a_cvs_file_gets_the_name_of_the_user(read):
    nodes = {name: {"bmc_ip": "NA", "vpc_ip": name} for name in ("b.example", "a.example")}
    login = {"username": "{user-id}", "priv_key_file": "/keys/{user-id}"}
    cluster = read(json.dumps({"_comment": "ours", **login, "head_node_dict": {}, "node_dict": nodes}), "cluster.json")
    me = getpass.getuser()
    assert logins(cluster) == [(name, me, None, f"/keys/{me}") for name in nodes]
    assert cluster.notes == ()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("type: fleet\nnodes: 2\n", ":1: this dstack fleet rents its machines"),
        ("type: fleet\nssh_config:\n  hosts:\n    - port: 22\n", ":4: a dstack host needs `hostname`"),
        ("lab:\n  user: ada\n  identity: k\n  hosts: [a]\n", ':3: unknown key "identity" in a SkyPilot pool'),
    ],
)
def test_a_mistake_is_told_in_the_words_of_the_tool(refusal, text, said):
    assert said in refusal(text)
