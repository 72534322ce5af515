"""The lock file and `make demo`."""

import os
import subprocess

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import CHECKOUT, need
from tests.support.base import write_program


def test_the_lock_pins_every_dependency_within_its_range_and_names_no_server():
    project = pytest.importorskip("tomllib").loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    text = (CHECKOUT / "requirements.lock").read_text()
    assert "://" not in text
    pins = [Requirement(line) for line in text.splitlines() if not line.startswith("#")]
    for wanted in map(Requirement, project["dependencies"] + project["optional-dependencies"]["dev"]):
        versions = [one.version for pin in pins if pin.name == canonicalize_name(wanted.name) for one in pin.specifier]
        assert versions and all(version in wanted.specifier for version in versions), f"{wanted}: run `make lock`"


def test_the_demo_on_a_mac_says_what_to_do_and_installs_nothing(tmp_path):
    write_program(tmp_path / "bin/uname", "echo Darwin")
    (tmp_path / "scripts").symlink_to(CHECKOUT / "scripts")
    env = {"PATH": f"{tmp_path / 'bin'}:{os.defpath}"}
    argv = [need("make"), "-f", CHECKOUT / "Makefile", "demo"]
    done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode and "This is Darwin" in done.stderr and "orch init" in done.stderr
    assert not (tmp_path / ".venv").exists()
