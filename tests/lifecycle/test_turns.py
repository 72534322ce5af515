from orchestrator.node.lifecycle import turns
from orchestrator.node.protocol.runs import Occupancy, Ticket

TICKETS = [Ticket(7, "late", (0,)), Ticket(5, "mine", (0, 1)), Ticket(5, "early", (0, 3)), Ticket(1, "first", (1,))]


def test_a_claim_clashes_with_any_other_that_shares_a_gpu():
    seen = Occupancy({"mine": (0,), "other": (1, 2), "apart": (3,)}, [])
    assert turns.holders(seen, "mine", (0, 1)) == ["other"]


def test_earlier_tickets_for_the_same_gpus_go_first():
    seen = Occupancy({}, TICKETS)
    assert turns.ahead(seen, "mine", 5, (0, 1)) == ["first", "early"]
    assert turns.ahead(seen, "mine", None, (0,)) == ["early", "late"]


def test_a_run_does_not_wait_for_gpus_that_it_has():
    assert turns.ahead(Occupancy({"mine": (0,)}, TICKETS), "mine", 5, (0, 1)) == ["first"]
