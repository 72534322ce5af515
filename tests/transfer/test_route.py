"""The chain, on a model of links: each node has a rate in and a rate out."""

import pytest

from orchestrator.transfer.route import REVIEW_EVERY, Route

RATE, SIZE, TICK = 10 << 20, 600 << 20, 0.1
NAMES = [f"n{number}" for number in range(16)]


def seconds_until_done(slow_in=(), slow_out=()):
    route, got, done = Route((), dict.fromkeys(NAMES, SIZE)), dict.fromkeys(NAMES, 0), {}
    for tick in range(1, 20_000):
        suppliers = {name: route.supplier(name) for name in NAMES if name not in done}
        hungry = [supplier for name, supplier in suppliers.items() if got.get(supplier, SIZE) > got[name]]
        before = dict(got)
        for name, supplier in suppliers.items():
            out = RATE / (10 if supplier in slow_out else 1) / max(1, hungry.count(supplier))
            step = min(out, RATE / (10 if name in slow_in else 1)) * TICK
            got[name] = max(got[name], min(before.get(supplier, SIZE), got[name] + int(step)))
            route.hear(name, got[name])
            done |= {name: tick * TICK} if got[name] == SIZE else {}
        if tick % round(REVIEW_EVERY / TICK) == 0:
            route.review()
        if len(done) == len(NAMES):
            return done
    raise AssertionError("it never ends")


def test_sixteen_nodes_take_about_as_long_as_one():
    assert max(seconds_until_done().values()) < 1.05 * SIZE / RATE


@pytest.mark.parametrize("slow", ["n0", "n1", "n7", "n15"])
@pytest.mark.parametrize("way", [("slow_in",), ("slow_out",), ("slow_in", "slow_out")], ids="+".join)
def test_a_slow_node_holds_up_no_other(slow, way):
    done = seconds_until_done(**dict.fromkeys(way, (slow,)))
    late = {name for name, seconds in done.items() if seconds > 1.4 * SIZE / RATE}
    assert late <= {slow}


def test_a_node_that_reaches_no_peer_is_left_to_the_controller():
    route = Route(["holder"], dict.fromkeys("abcde", 1))
    tried = []
    while supplier := route.supplier("e"):
        tried.append(supplier)
        route.fail("e", supplier)
    assert tried == ["d", "c", "b"]
    route.drop("d")
    assert route.supplier("e") == "a"
