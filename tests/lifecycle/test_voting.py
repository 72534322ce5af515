from orchestrator.node.lifecycle import voting
from orchestrator.node.protocol.pool import Ballot, Proposal, Vote
from tests.lifecycle.samples import record

LOW = Ballot(1, "b")
MIDDLE = Ballot(2, "a")
HIGH = Ballot(2, "b")
EARLIER = Proposal(LOW, record("as"))
LATER = Proposal(MIDDLE, record("sb"))


def test_a_promise_is_only_ever_raised_and_keeps_what_was_accepted():
    assert voting.promise(Vote(), LOW) == Vote(LOW)
    assert voting.promise(Vote(LOW, EARLIER), MIDDLE) == Vote(MIDDLE, EARLIER)
    assert voting.promise(Vote(HIGH), MIDDLE) == Vote(HIGH)


def test_a_proposal_is_accepted_unless_a_higher_ballot_was_promised():
    for before in (Vote(), Vote(LOW, EARLIER), Vote(MIDDLE)):
        assert voting.accept(before, LATER) == Vote(MIDDLE, LATER)
    assert voting.accept(Vote(HIGH), LATER) == Vote(HIGH)


def test_a_new_ballot_outranks_all_that_are_known():
    assert voting.new_ballot("a", [Vote()], wall_time=9.0) == Ballot(1, "a", 9.0)
    assert voting.new_ballot("a", [Vote(LOW), Vote(HIGH)], wall_time=9.0) == Ballot(3, "a", 9.0)


def test_only_a_higher_promise_outranks_a_ballot():
    assert not voting.is_outranked(MIDDLE, [Vote(), Vote(LOW), Vote(MIDDLE)])
    assert voting.is_outranked(MIDDLE, [Vote(), Vote(HIGH)])


def test_only_votes_for_this_very_ballot_count():
    votes = {"a": Vote(MIDDLE, LATER), "b": Vote(MIDDLE, EARLIER), "c": Vote(HIGH), "s": Vote()}
    assert voting.promisers(MIDDLE, votes) == {"a", "b"}
    assert voting.accepters(LATER, votes) == {"a"}


def test_the_record_that_was_accepted_last_is_proposed_again():
    assert voting.earlier_record([Vote(HIGH)]) is None
    assert voting.earlier_record([Vote(HIGH, EARLIER), Vote(HIGH, LATER), Vote(HIGH)]) == LATER.record
