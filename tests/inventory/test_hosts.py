import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.errors import InputError
from orchestrator.hosts import MAX_HOSTS, expand, fold

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("gpu[01-03]", "gpu01 gpu02 gpu03"),
        ("gpu[01:03]", "gpu01 gpu02 gpu03"),
        ("gpu[9-11]", "gpu9 gpu10 gpu11"),
        ("gpu[099-100]", "gpu099 gpu100"),
        ("z[3,1-2],a b", "z3 z1 z2 a b"),
        ("r[1-2]n[a:b].example", "r1na.example r1nb.example r2na.example r2nb.example"),
        ("n[1:7:3],m[0-4/4],k[:1]", "n1 n4 n7 m0 m4 k0 k1"),
        ("a,a,", "a a"),
    ],
)
def test_ranges_expand_in_the_order_written(pattern, names):
    assert expand(pattern) == names.split()


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("gpu[4-1]", "backwards"),
        ("gpu[1-4", "bracket"),
        ("gpu1]", "bracket"),
        ("gpu[]", "not a host range"),
        ("gpu[1..4]", "not a host range"),
        ("gpu[A-z]", "not a host range"),
        ("gpu[1:4:0]", "step"),
        ("gpu[0-999999999999999999]", "10,000"),
        ("a[1-200]b[1-200]", "10,000"),
        (f"a[1-{MAX_HOSTS}],b", "10,000"),
        ("a" * 254, "253"),
    ],
)
def test_a_bad_range_is_refused_with_its_cause(pattern, cause):
    with pytest.raises(InputError, match=cause):
        expand(pattern)


@pytest.mark.parametrize(
    "text", ["gpu[01-16,18-64]", "gpu[9-11]", "gpu1,login", "10.0.0.[1-3]", "gpu[1-4].rack1", "r1n[1-2],r2n[1-3]", ""]
)
def test_names_fold_to_the_usual_spelling(text):
    assert fold(expand(text)) == text


@SEEDED
@given(st.lists(st.from_regex(r"(a|b-)[0-9]{0,3}(\.r[0-2]{1,2})?", fullmatch=True), max_size=20))
def test_folding_loses_and_invents_no_name(names):
    assert sorted(expand(fold(names))) == sorted(set(names))


@SEEDED
@given(st.text("ab019[]-:,/ ٣", max_size=16))
def test_any_pattern_expands_within_the_limit_or_is_refused(pattern):
    try:
        names = expand(pattern)
    except InputError as error:
        assert error.fix
    else:
        assert len(names) <= MAX_HOSTS
        assert set(expand(fold(set(names)))) == set(names)
