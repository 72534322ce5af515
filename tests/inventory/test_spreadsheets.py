"""Host lists as spreadsheets save them."""

import pytest

TWO = [("n1", "192.0.2.1"), ("n2", "192.0.2.2")]


def addresses(cluster):
    return [(node.name, node.host) for node in cluster.nodes]


@pytest.mark.parametrize(
    "text",
    [
        "host,ip\nn1,192.0.2.1\nn2,192.0.2.2\n",
        "IP Address,Host Name\n192.0.2.1,n1\n192.0.2.2,n2\n",
        "name,host\nn1,192.0.2.1\nn2,192.0.2.2\n",
        '"host","ip"\n"n1","192.0.2.1"\n"n2","192.0.2.2"\n',
        "Our cluster: March,,\n,,\n#,Node,IP\n1,n1,192.0.2.1\n,,\n2,n2,192.0.2.2\nTotal,2,\n",
        "Hosts,as of March\nhost,ip\nn1,192.0.2.1\nn2,192.0.2.2\n",
        "Hosts\nhost,ip\nn1,192.0.2.1\nn2,192.0.2.2\n",
        'host,ip,GPUs,notes\nn1,192.0.2.1,8,"fan: loud, old\nask Ada"\nn2,192.0.2.2/24,8,a=b\n',
        ",host,ip\n,n1,192.0.2.1\n,n2,192.0.2.2\n",
        "n1,192.0.2.1\nn2,192.0.2.2\n",
        "192.0.2.1,n1\n192.0.2.2,n2\n",
        "n1,192.0.2.1,8,MI300X\nn2,192.0.2.2,8,MI300X\n",
        "Rechner,Anschrift\nn1,192.0.2.1\nn2,192.0.2.2\n",
    ],
)
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize(("name", "encoding"), [("hosts.csv", "utf-8-sig"), ("hosts.txt", "utf-16")])
def test_each_row_is_one_node(read, text, delimiter, name, encoding):
    saved = text.replace(",", delimiter).replace("\n", "\r\n").encode(encoding)
    assert addresses(read(saved, name)) == TWO


@pytest.mark.parametrize(
    "text",
    ["Hostname\nn1\nn2\n", '"n1"\n"n2"\n', "n1;\nn2;\n", "n1,,\nn2,,\n", "n1,8\nn2,8\n", "node,rack\nn1,r1\nn2,r2\n"],
)
def test_names_alone_are_enough(read, text):
    assert addresses(read(text, "hosts")) == [("n1", "n1"), ("n2", "n2")]


@pytest.mark.parametrize("text", ["server\nn1\nn2\nn3\n", "n1,n2\nn3,n4\n", "n[1-2],login\nn3\n", "a,b,c,d\n"])
def test_a_plain_list_stays_one(read, text):
    assert len(read(text, "hosts").nodes) == 4


def test_known_columns_become_node_keys_and_a_password_is_left_out(read):
    cluster = read("Name,IP,User,SSH port,Slots,Group,Password\nGPU 1,192.0.2.1,ada,2200.0,4,Rack A,hunter2\n", "h.csv")
    [node] = cluster.nodes
    assert (node.name, node.user, node.port, node.nproc_per_node, node.groups) == ("GPU-1", "ada", 2200, 4, ("Rack-A",))
    assert "Password" in cluster.notes[0] and "hunter2" not in repr(cluster)


def test_an_unused_column_of_addresses_is_named(read):
    cluster = read("host,BMC IP,IP\nn1,198.51.100.1,192.0.2.1\nn2,198.51.100.2,192.0.2.2\n", "hosts.csv")
    assert addresses(cluster) == TWO
    assert "BMC IP" in cluster.notes[0]


@pytest.mark.parametrize(
    ("text", "start"),
    [
        ("n1,ada\nn2,bob\n", "hosts.csv:1: cannot tell which column"),
        ("192.0.2.1,198.51.100.1\n192.0.2.2,198.51.100.2\n", "hosts.csv:1: cannot tell which column"),
        ("n1,server\nn2,worker\n", "hosts.csv:1: cannot tell which column"),
        ("name,ip\n", "hosts.csv:1: there are no nodes"),
        ("host,port\nn1,22\nn2,many\n", "hosts.csv:3: port must be"),
        ("host,ip\nn1,192.0.2.1\nn1,192.0.2.2\n", "hosts.csv:3: duplicate node"),
        ("host,ip\nn1,192.0.2.1\nAsk Ada first,\n", 'hosts.csv:3: "Ask Ada first" is not one host'),
    ],
)
def test_a_doubtful_table_is_refused_with_its_line(refusal, text, start):
    assert refusal(text, "hosts.csv").startswith(start)


def test_a_workbook_is_named_as_one(refusal):
    assert "Save the sheet as CSV" in refusal(b"PK\x03\x04\0\0", "hosts.xlsx")
