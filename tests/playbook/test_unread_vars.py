"""A playbook never runs with other values than the group_vars beside it would give it under Ansible."""

import pytest

PLAYBOOK = """
- hosts: all
  gather_facts: false
  tasks:
    - debug: {msg: "the colour is {{ colour | default('grey') }}"}
"""


@pytest.mark.parametrize("path", ["site/group_vars/all.yml", "site/host_vars/node1/main.yml"])
def test_a_variable_beside_the_playbook_is_refused_with_its_line(local, path):
    local.inventory()
    local.write("site/play.yml", PLAYBOOK)
    local.write(path, "other: 1\ncolour: red\n")
    refusal = local.orch("play", "site/play.yml").expect(2).stderr
    assert f"{path}:2" in refusal and "ansible-playbook" in refusal
    assert "is blue" in local.orch("play", "site/play.yml", "-e", "colour=blue").expect().stdout


def test_variables_that_do_not_matter_are_no_reason_to_refuse(local):
    local.inventory()
    local.write("play.yml", PLAYBOOK)
    local.write("group_vars/all.yml", "other: 1\n")
    local.write("group_vars/web.yml", "colour: red\n")
    assert "is grey" in local.orch("play", "play.yml").expect().stdout


def test_those_beside_an_ansible_inventory_are_read(local):
    local.write("hosts.ini", "[gpus]\nnode1 ansible_connection=local\n")
    local.write("play.yml", PLAYBOOK)
    local.write("group_vars/gpus.yml", "colour: red\n")
    assert "is red" in local.orch("play", "play.yml", "-i", "hosts.ini").expect().stdout
