"""The same playbook on two like clusters: one under `orch play`, one under ansible-playbook."""

import difflib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import VENV_BIN

PLAYS = Path(__file__).parent / "plays"
ANSIBLE_ENV = {
    "ANSIBLE_PIPELINING": "1",
    "ANSIBLE_STDOUT_CALLBACK": "ansible.posix.json",
    "ANSIBLE_PYTHON_INTERPRETER": "/usr/bin/python3",
    "ANSIBLE_SSH_CONTROL_PATH_DIR": "/run/ansible",
    "PYTHONWARNINGS": "ignore",
}
# What playbooks read of a result. Messages are compared only where they are the result, as of debug.
COMPARED = "rc stdout_lines stderr_lines stat found before after uid gid owner group mode state home shell".split()
_VARYING = {"atime", "mtime", "ctime", "inode", "dev", "blocks", "block_size"}
_ANSIBLE_ONLY = {"attr_flags", "attributes", "charset", "mimetype", "version"}


def need_ansible():
    pytest.importorskip("ansible_collections.ansible.posix")
    return VENV_BIN / "ansible-playbook"


def snapshot(host, *paths):
    """Every file's kind, mode, owner, link target and digest."""
    listing = f"""
        for top in {" ".join(paths)}; do [ -e $top ] || continue
          find $top \\( -name .git -o -name __pycache__ \\) -prune \\
            -o -printf '%p %y %m %u:%g %l\\n' -type f -exec sha1sum {{}} +
        done | sed -E 's/\\.[0-9]+\\.[-0-9]+@[0-9:]+~/.BACKUP/' | sort"""
    return host.run(listing, root=True).stdout.splitlines()


class Twins:
    def __init__(self, make_cluster, hosts, inventory, **options):
        self.ansible = need_ansible()
        self.ours, self.theirs = make_cluster(hosts, **options), make_cluster(hosts, **options)
        self.hosts = [*self.ours, *self.theirs]
        for cluster in (self.ours, self.theirs):
            cluster.write("hosts.ini", inventory)

    def play(self, playbook, *flags):
        """Runs both, asserts that every task and count agrees, and returns orch's report."""
        words = [PLAYS / playbook, "-i", "hosts.ini", *flags]
        with ThreadPoolExecutor() as pool:
            theirs = pool.submit(self.theirs.run, [self.ansible, *words], env=ANSIBLE_ENV, timeout=850)
            ours = self.ours.orch("play", *words, "--json", timeout=850)
        theirs = theirs.result()
        report, reference = ours.json(), theirs.json()
        _assert_same(_our_story(report), _their_story(reference))
        counts = {host.pop("name"): host for host in json.loads(ours.stdout)["recap"]}
        for numbers in reference["stats"].values():
            numbers["failed"] = numbers.pop("failures")
            del numbers["rescued"]
        assert counts == reference["stats"]
        assert bool(ours.code) == bool(theirs.code)
        return report

    def same_files(self, *paths):
        """On the first host of each."""
        _assert_same(snapshot(self.ours[0], *paths), snapshot(self.theirs[0], *paths))


def _assert_same(ours, theirs):
    assert ours
    __tracebackhide__ = True
    if ours != theirs:
        pytest.fail("\n".join(difflib.unified_diff(theirs, ours, "ansible", "orch", n=0, lineterm="")))


def _our_story(report):
    return [
        line
        for task in report["tasks"]
        for node in sorted(task["nodes"], key=lambda node: node["name"])
        for line in _lines(task["name"], node["name"], task["module"], node["result"])
    ]


def _their_story(reference):
    return [
        line
        for play in reference["plays"]
        for task in play["tasks"]
        for host, result in sorted(task["hosts"].items())
        for line in _lines(task["task"]["name"], host, result["action"].rpartition(".")[2], result)
    ]


def _lines(name, host, module, result):
    """A line for the task, and one for each item of its loop."""
    name = name.removeprefix("ansible.builtin.")
    for number, one in enumerate([result, *result.get("results", ())]):
        status = next((word for word in ("failed", "skipped", "changed") if one.get(word)), "ok")
        keys = ["msg"] if module == "debug" else COMPARED
        if "results" in one or status in ("failed", "skipped") or module in ("apt", "pip", "user", "git", "get_url"):
            keys = ["rc"] if module in ("command", "shell") else []
        if module in ("copy", "template"):
            keys = []  # Ansible's keys depend on which of its code paths ran
        values = {key: one[key] for key in keys if key in one}
        if "stat" in values:
            values["stat"] = {key: value for key, value in one["stat"].items() if key not in _VARYING | _ANSIBLE_ONLY}
        yield f"{name} #{number} on {host}: {status} {json.dumps(values, sort_keys=True)}"
