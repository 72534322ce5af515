"""Wrapping and tables, at every width."""

import pytest

from orchestrator.cli.views import layout
from orchestrator.text import printable

RED = "\x1b[31m{}\x1b[0m"
TITLES = ["RUN", "STATE", "NOTE"]
ROWS = [
    ["3fa9c2e1", RED.format("succeeded"), "its supervisor is gone; `orch down` stops the 3 tasks left"],
    ["77c1d0b4", "running", RED.format("名前 /data/a/rather/long/path/to/model.safetensors is missing")],
]


def words_in(lines):
    return sorted(printable(" ".join(lines)).split())


@pytest.mark.parametrize("width", range(20, 100, 7))
def test_a_table_keeps_every_word_whole(width):
    lines = layout.table(ROWS, TITLES, width)
    for word in words_in(cell for row in ROWS for cell in row):
        assert word in words_in(lines)
    assert all(layout.columns(line) <= width or " " not in line.strip() for line in lines)


def test_columns_stay_aligned_and_a_colour_stays_in_its_cell():
    rows = [[RED.format("one two three four five six"), "x"], ["名前", "y"]]
    assert layout.table(rows, [], 21) == [
        RED.format("one two three four") + "  x",
        RED.format("five six"),
        "名前" + " " * 16 + "y",
    ]


def test_a_line_breaks_at_spaces_and_not_inside_a_command():
    assert layout.wrap_line("  | then run `orch down 3fa9` again", 24) == [
        "  | then run",
        "    `orch down 3fa9`",
        "    again",
    ]


def test_a_long_list_of_nodes_breaks_after_a_comma():
    assert layout.wrap_line("on alpha.example,beta.example,gamma.example", 30) == [
        "on alpha.example,beta.example,",
        "gamma.example",
    ]
