import json
import random
from collections import Counter

import pytest

from orchestrator.errors import NotReady
from orchestrator.inventory.model import Job
from orchestrator.plan import proof
from orchestrator.plan.facts import Facts, JobView
from orchestrator.plan.model import Plan
from tests.plan.builders import FABRIC, MGMT, facts, nic, plan, roce, told, values, warnings

FAST = nic("fast", "10.2.0.{n}/24", gbps=100)


def three(*nics, **more):
    return [facts(n, *nics, **more) for n in (1, 2, 3)]


def dead(start, outcome="silent"):
    return lambda leg: outcome if leg.address.startswith(start) else None


@pytest.mark.parametrize(
    ("nics", "chosen"),
    [
        ([MGMT, FABRIC], "eth1"),
        ([MGMT, FABRIC, FAST], "fast"),
        ([MGMT, nic("slow", "10.2.0.{n}/24", gbps=1)], "eth0"),
        ([MGMT, nic("down", "10.2.0.{n}/24", gbps=100, up=False)], "eth0"),
        ([MGMT, nic("same", "172.17.0.1/16", gbps=100)], "eth0"),
        ([MGMT, nic("tailscale0", "100.64.0.{n}/32", gbps=100, kind="tun")], "eth0"),
        ([MGMT, nic("cni0", "10.244.{n}.1/24", gbps=None, kind="bridge")], "eth0"),
        ([MGMT, nic("br0", "10.2.0.{n}/24", gbps=100, kind="bridge")], "br0"),
        ([MGMT, nic("eth0:1", "10.2.0.{n}/24", gbps=100, kind="alias")], "eth0"),
        ([MGMT, nic("local", "fe80::{n}/64", gbps=100)], "eth0"),
        ([MGMT, nic("cable", "169.254.7.{n}/16", gbps=200)], "cable"),
        ([MGMT, nic("p2p", "10.2.{n}.1/31", gbps=100)], "p2p"),
        ([MGMT, nic("six", "fd00::{n}/64", gbps=100)], "six"),
        ([nic("eth0", "10.0.0.{n}/32", gbps=None)], "eth0"),
    ],
)
def test_the_fastest_real_network_wins_and_a_tie_spares_ssh(nics, chosen):
    made = plan(three(*nics))
    assert values(made, "GLOO_SOCKET_IFNAME") == [chosen] * 3
    assert values(made, "NCCL_SOCKET_IFNAME") == [f"={chosen}"] * 3
    assert made.proved and not made.warnings


def test_a_network_is_as_fast_as_its_slowest_link():
    nodes = [facts(1, MGMT, FAST), facts(2, MGMT, nic("fast", "10.2.0.2/24", gbps=1))]
    assert plan(nodes).rejected == {"10.2.0.0/24": "it is slower: 1 Gb/s"}


@pytest.mark.parametrize("prefixes", [(24, 24), (16, 24), (31, 32)])
def test_nics_are_matched_by_address_whatever_their_names_and_order(prefixes):
    nodes = [
        facts(1, MGMT, nic("a", f"10.1.0.2/{prefixes[0]}"), nic("b", "192.168.1.1/24")),
        facts(2, nic("c", "172.20.0.1/24"), nic("d", f"10.1.0.4/{prefixes[1]}"), MGMT),
    ]
    made = plan(nodes, outcome=dead(("10.0.", "192.", "172.")))
    assert values(made, "GLOO_SOCKET_IFNAME") == ["a", "d"]
    assert values(made, "MASTER_ADDR") == ["10.1.0.2"] * 2


def test_the_address_is_the_one_that_a_library_binds():
    made = plan(three(nic("eth0", "fd00::{n}/64", "10.0.0.{n}/24", "10.5.0.{n}/24")), nic=("10.5.0.0/24",))
    assert made.master_addr == "10.0.0.1"
    assert "bind the first address of eth0" in warnings(made)


def test_a_dead_network_is_passed_over_quietly_and_a_half_dead_one_loudly():
    assert not plan(three(MGMT, FABRIC), outcome=dead("10.1.")).warnings
    made = plan(three(MGMT, FABRIC), outcome=dead("10.1.0.2"))
    assert made.network == "10.0.0.0/24"
    assert "n1 cannot reach n2 at 10.1.0.2" in warnings(made)


def test_a_fast_network_that_one_node_has_lost_is_named():
    made = plan([facts(1, MGMT, FAST), facts(2, MGMT, FAST), facts(3, MGMT)])
    assert "10.2.0.0/24 would be better than 10.0.0.0/24, but it is on n[1-2] only" in warnings(made)


def test_unequal_mtus_lose_rank_but_do_not_refuse():
    jumbo = nic("fast", "10.2.0.1/24", gbps=100, mtu=9000)
    made = plan([facts(1, MGMT, jumbo), facts(2, MGMT, FAST)])
    assert made.network == "10.0.0.0/24" and "9000 on n1, 1500 on n2" in warnings(made)
    alone = plan([facts(1, jumbo), facts(2, FAST)])
    assert alone.network == "10.2.0.0/24" and "9000 on n1, 1500 on n2" in warnings(alone)


def test_a_route_by_another_nic_loses_rank_and_warns():
    def by_mgmt(leg):
        return "10.0.0.2" if leg.source == "n2" else None

    made = plan(three(MGMT, FAST), source=by_mgmt)
    assert made.network == "10.0.0.0/24" and "leaves by another NIC" in warnings(made)
    pinned = plan(three(MGMT, FAST), source=by_mgmt, nic=("fast",))
    assert pinned.network == "10.2.0.0/24" and "n2: traffic for 10.2.0.0/24 leaves" in warnings(pinned)


@pytest.mark.parametrize(
    ("other", "chosen"),
    [(nic("eth0", "10.0.0.{n}/24", gbps=1), "eth0"), (nic("eth0", "203.0.113.{n}/24", gbps=1), "fast")],
)
def test_with_rdma_sockets_prefer_a_private_network_that_is_no_rail(other, chosen):
    nodes = [facts(n, other, FAST, hcas=[roce("mlx5_0", f"10.2.0.{n}", nics=("fast",))]) for n in (1, 2)]
    made = plan(nodes)
    assert values(made, "GLOO_SOCKET_IFNAME") == [chosen] * 2 and not made.warnings


@pytest.mark.parametrize(
    "keys",
    [
        {"nic": ("eth0",)},
        {"nic": ("10.0.0.0/16",)},
        {"nic": ("absent", "eth0")},
        {"each": {"n2": {"nic": ("eth0",)}}},
        {"env": {"NCCL_SOCKET_IFNAME": "eth"}},
        {"env": {"NCCL_SOCKET_IFNAME": "^lo,fast"}},
        {"env": {"GLOO_SOCKET_IFNAME": "eth0"}},
    ],
)
def test_a_pin_is_followed_and_proved_and_never_replaced(keys):
    made = plan(three(MGMT, FAST), **keys)
    assert made.master_addr == "10.0.0.1" and values(made, "GLOO_SOCKET_IFNAME") == ["eth0"] * 3
    with pytest.raises(NotReady, match="names does not connect all 3 nodes"):
        plan(three(MGMT, FAST), outcome=dead("10.0."), **keys)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"nic": ("eth7",)}, "`nic: eth7` matches no interface; there are eth0, docker0"),
        ({"nic": ("off",)}, "names off, which is down"),
        ({"nic": ("docker0",)}, "n[1-3] have the same address on docker0"),
        ({"env": {"NCCL_SOCKET_IFNAME": "=eth"}}, "NCCL_SOCKET_IFNAME==eth (set in `env`) matches no interface"),
        ({"env": {"GLOO_SOCKET_IFNAME": "=eth0"}}, "GLOO_SOCKET_IFNAME==eth0 (set in `env`) matches no interface"),
    ],
)
def test_a_pin_that_cannot_work_is_refused_with_its_origin(keys, words):
    with pytest.raises(NotReady) as error:
        plan(three(MGMT, nic("off", "10.3.0.{n}/24", up=False), nic("docker0", "172.17.0.1/16")), **keys)
    assert words in told(error)


@pytest.mark.parametrize(
    "env", [{"NCCL_SOCKET_IFNAME": "eth0", "GLOO_SOCKET_IFNAME": "eth1"}, {"NCCL_SOCKET_FAMILY": "AF_INET6"}]
)
def test_every_address_that_a_library_will_bind_is_proved(env):
    nodes = three(nic("eth0", "10.0.0.{n}/24", "fd00::{n}/64"), nic("eth1", "10.1.0.{n}/24", gbps=1))
    assert plan(nodes, env=env).proved
    with pytest.raises(NotReady):
        plan(nodes, env=env, outcome=dead(("10.1.", "fd00")))


def test_a_stale_master_address_is_blamed_in_place_of_the_network():
    nodes = three(MGMT, FABRIC, view=JobView(env={"MASTER_ADDR": "localhost"}))
    with pytest.raises(NotReady, match=r"MASTER_ADDR=localhost \(set in the node's login environment\) does not lead"):
        plan(nodes, outcome=dead("localhost", "refused"))
    assert plan(nodes, job=Job(master_addr="head"), outcome=dead("localhost")).master_addr == "head"


def test_a_refusal_names_pair_and_direction():
    with pytest.raises(NotReady) as error:
        plan(three(MGMT), outcome=lambda leg: "silent" if leg[:2] == ("n3", "n2") else None)
    assert [(p.node, p.message.split(":")[0]) for p in error.value.problems] == [("n3", "cannot reach n2 at 10.0.0.2")]


def test_nodes_without_a_common_ip_version_are_refused():
    with pytest.raises(NotReady, match="no IP version in common"):
        plan([facts(1), facts(2, nic("eth0", "fd00::2/64"))])


def test_one_machine_needs_neither_network_nor_proof():
    single = facts(1)
    for nodes in ([single], [single, Facts(**{**vars(single), "name": "again"})]):
        made = plan(nodes, outcome=lambda leg: "silent")
        assert not made.proved and {node.address for node in made.nodes} == {"127.0.0.1"}


def test_without_probes_a_guess_does_not_beat_a_shared_subnet():
    made = plan(three(MGMT, nic("p2p", "10.2.{n}.1/31", gbps=100)), probing=False)
    assert made.network == "10.0.0.0/24" and not made.proved
    assert "not probed" in made["n1"].reasons["NCCL_SOCKET_IFNAME"]


@pytest.mark.parametrize("size", [2, 8, 9, 64, 301])
def test_peers_are_bounded_and_rank_0_is_tried_both_ways(size):
    names = [f"n{n}" for n in range(size)]
    pairs = proof.pairs(names)
    assert all(("n0", name) in pairs and (name, "n0") in pairs for name in names[1:])
    assert max(Counter(source for source, _ in pairs if source != "n0").values()) <= 7
    assert len(proof.pairs(names, every_pair=True)) == size * (size - 1)


@pytest.mark.parametrize("seed", range(10))
def test_no_split_of_a_large_cluster_escapes(seed):
    chance = random.Random(seed)
    island = {f"n{n}" for n in chance.sample(range(1, 41), chance.randint(1, 39))}
    with pytest.raises(NotReady):
        plan(
            [facts(n) for n in range(1, 41)],
            outcome=lambda leg: "silent" if (leg.source in island) != (leg.target in island) else None,
        )


def test_islands_are_named():
    def across(leg):
        return "no route" if (int(leg.source[1:]) <= 16) != (int(leg.target[1:]) <= 16) else None

    with pytest.raises(NotReady, match=r"nothing passed between n\[1-16\] and n\[17-40\]") as error:
        plan([facts(n) for n in range(1, 41)], outcome=across)
    assert len({problem.message for problem in error.value.problems}) <= 3


@pytest.mark.parametrize("seed", range(60))
def test_a_cluster_with_any_working_network_gets_the_fastest_of_them(seed):
    chance = random.Random(seed)
    speeds = {network: chance.choice([1, 10, 25, 100]) for network in range(chance.randint(1, 5))}
    working = set(chance.sample(list(speeds), chance.randint(1, len(speeds))))
    prefixes = {network: chance.choice([24, 31, 32]) for network in speeds}
    nodes = []
    for n in range(1, chance.randint(2, 12) + 1):
        names = chance.sample(range(9), len(speeds))
        nics = [nic(f"e{names[k]}", f"10.{k}.0.{2 * n}/{prefixes[k]}", gbps=speeds[k]) for k in speeds]
        nics.append(nic("docker0", "172.17.0.1/16"))
        nodes.append(facts(n, *chance.sample(nics, len(nics)), ssh_address=f"10.0.0.{2 * n}"))
    made = plan(
        nodes,
        outcome=lambda leg: None if int(leg.address.split(".")[1]) in working else "silent",
        source=lambda leg: f"10.{leg.address.split('.')[1]}.0.{2 * int(leg.source[1:])}",
    )
    (network,) = {int(node.address.split(".")[1]) for node in made.nodes}
    assert network in working and speeds[network] == max(speeds[k] for k in working)
    assert all(node.reasons[name] for node in made.nodes for name in node.env)
    assert Plan.from_json(json.loads(json.dumps(made.to_json()))) == made
