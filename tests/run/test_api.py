import re

import pytest

from tests.run.jobs import PYTHON
from tests.support import CHECKOUT


@pytest.mark.slow
def test_the_documented_example_runs(local):
    (example,) = re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs/reference/api.md").read_text(), re.DOTALL)
    local.inventory()
    local.write("train.sh", "echo hello from $NODE_RANK")
    result = local.run([PYTHON, "-c", example]).expect()
    assert not result.stderr
    assert {"node1 0", "node2: hello from 1", "succeeded", "tcp True"} <= set(result.stdout.splitlines())


def test_the_public_names_are_the_documented_ones():
    from orchestrator import api

    manual = (CHECKOUT / "docs/reference/api.md").read_text()
    assert [name for name in api.__all__ if not re.search(rf"`{name}\b", manual) or not hasattr(api, name)] == []


@pytest.mark.slow
def test_follow_takes_grep_as_text_and_why_has_its_keys_where_nothing_failed(local):
    local.inventory(job={"command": "echo wanted; echo other"})
    local.orch("up").expect()
    script = "from orchestrator import api; print({line.text for line in api.follow(None, grep='want.d')})"
    assert local.run([PYTHON, "-c", script]).expect().stdout == "{'wanted'}\n"

    row = re.search(r"^\| `why` \|(.*)", (CHECKOUT / "docs/reference/commands.md").read_text(), re.MULTILINE)
    assert set(local.orch("why", "--json").expect().json()) == set(re.findall(r"`(\w+)`", row[1]))
