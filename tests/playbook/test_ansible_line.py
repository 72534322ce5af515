"""The line that `orch play` prints for a playbook that it refuses runs that playbook."""

import os

import pytest

from tests.playbook.twins import ANSIBLE_ENV, need_ansible

PLAYBOOK = """
- hosts: all
  gather_facts: false
  tasks:
    - block:
        - command: echo {{ word | quote }} {{ colour }} WHAT
      tags: wanted
    - fail:
    - debug: {msg: "WHAT"}
"""
WORD = "it's $(touch hacked)"


@pytest.mark.parametrize(
    ("inventory", "what", "said"),
    [("inventory.yml", "{{ orch_facts.gpu_count }}", "0"), ("my hosts.ini", "-", "-"), (None, "-", "-")],
)
def test_the_printed_line_runs_a_refused_playbook_on_the_same_nodes(cluster, inventory, what, said):
    controller = cluster.new_controller()
    controller.inventory(defaults={"vars": {"colour": "red"}})
    controller.write("my hosts.ini", "[gpus]\ngpu0[1:3]\n[gpus:vars]\ncolour=red\n")
    controller.write("my site.yml", PLAYBOOK.replace("WHAT", what))
    flags = ["--limit", "gpu[02-03]", "--tags", "wanted", "-e", f'{{"word": "{WORD}"}}', "--accept-new"]

    refusal = controller.orch("play", "my site.yml", *flags, *(["-i", inventory] if inventory else [])).expect(2).stderr

    assert refusal.count("subset of Ansible") == 1
    line = refusal.splitlines()[-1]
    assert ("--export" in line) == (inventory != "my hosts.ini")
    env = {**ANSIBLE_ENV, "PATH": f"{need_ansible().parent}:{os.defpath}"}
    (task,) = controller.run(["sh", "-c", line], env=env, timeout=200).expect(0).json()["plays"][0]["tasks"]
    messages = {host: result["stdout"] for host, result in task["hosts"].items()}
    assert messages == dict.fromkeys(["gpu02", "gpu03"], f"{WORD} red {said}")


@pytest.mark.parametrize(
    ("task", "code", "offered"),
    [
        ("file: {path: a, state: '{{ \"hard\" }}'}", 1, True),
        ("copy: {dest: a}", 2, False),
        ("command: 'false'", 1, False),
    ],
)
def test_ansible_is_offered_for_what_orch_lacks_and_not_for_mistakes(local, task, code, offered):
    local.inventory()
    local.write("p.yml", f"- hosts: all\n  gather_facts: false\n  tasks:\n  - {task}\n")
    assert ("ansible-playbook" in local.orch("play", "p.yml").expect(code).stderr) == offered
