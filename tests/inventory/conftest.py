import os
from pathlib import Path

import pytest

from orchestrator.errors import InputError
from orchestrator.inventory.load import load


@pytest.fixture
def fixtures():
    return Path(__file__).parent / "fixtures"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files into an empty current folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ORCH_INVENTORY", raising=False)

    def write(text, name="inventory.yml"):
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return name

    return write


@pytest.fixture
def read(write):
    return lambda text, name="inventory.yml", **options: load(write(text, name), **options)


@pytest.fixture
def refusal(read):
    """The message and the fix with which an inventory is refused."""

    def refusal(*args, **options):
        with pytest.raises(InputError) as caught:
            read(*args, **options)
        return f"{caught.value.message}\n{caught.value.fix}"

    return refusal
