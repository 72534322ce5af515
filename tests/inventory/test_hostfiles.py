import pytest

from orchestrator.errors import InputError
from orchestrator.inventory.load import load


def summary(cluster):
    return [(node.name, node.nproc_per_node, node.port) for node in cluster.nodes]


@pytest.mark.parametrize(
    ("text", "nodes"),
    [
        ("b slots=8\na slots = 4 # half", [("b", 8, None), ("a", 4, None)]),
        ("a\tslots=2 max-slots=8 port=2200\nb max_slots=3", [("a", 2, 2200), ("b", 3, None)]),
        ("a:8\nb:2222\nc:22", [("a", 8, None), ("b", None, 2222), ("c", None, 22)]),
        ("b\nb\na\na\n", [("b", 2, None), ("a", 2, None)]),
        ("# hosts\n\na\n; and\nb\n", [("a", None, None), ("b", None, None)]),
        ("g[1,3],c1\n", [("g1", None, None), ("g3", None, None), ("c1", None, None)]),
        ("a b\n", [("a", None, None), ("b", None, None)]),
        ("fd00::\n[fd00::2]:2200", [("fd00::", None, None), ("fd00::2", None, 2200)]),
        ("节点1\nनोड", [("节点1", None, None), ("नोड", None, None)]),
    ],
)
@pytest.mark.parametrize("name", ["hostfile", "hosts.yml"])
def test_a_hostfile_is_known_by_its_content(read, text, nodes, name):
    assert summary(read(text, name)) == nodes


def test_lines_of_etc_hosts_give_names_their_addresses(read):
    nodes = read("10.0.0.1 a\nb 10.0.0.2", "hosts").nodes
    assert [(node.name, node.host) for node in nodes] == [("a", "10.0.0.1"), ("b", "10.0.0.2")]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a slots=8\nb slot=8", 'Did you mean "slots"'),
        ("a slots=8\nb slots=many", "whole number"),
        ("a slots=8\nb slots＝8", "full-width equals"),
        ("a\nb:64", "a port or a number of slots"),
        ("a\na\nb", "duplicate node"),
        ("a\nb 8", "slots=8"),
        ("a\nmy other hosts", "one host"),
    ],
)
def test_a_doubtful_line_is_refused(refusal, text, said):
    message = refusal(text, "hostfile")
    assert message.startswith("hostfile:2: ") and said in message


def test_hosts_can_be_typed_in_place_of_a_file():
    assert summary(load("a,")) == [("a", None, None)]
    assert [node.name for node in load("gpu[08-09,11],cpu1").nodes] == ["gpu08", "gpu09", "gpu11", "cpu1"]
    one, two = load("me@h.example:2201,h.example:2202").nodes
    assert (one.name, one.host, one.user, two.name) == ("h.example-2201", "h.example", "me", "h.example-2202")
    with pytest.raises(InputError, match="duplicate node"):
        load("a,a,")
