"""What is refused before connecting, and how."""

import random
import subprocess

import pytest

from orchestrator.errors import InputError
from orchestrator.inventory.model import Cluster, Node
from orchestrator.node.tasks import modes, pip, setup
from orchestrator.playbook import sources
from orchestrator.playbook.load import Loader
from orchestrator.playbook.model import PlayOptions
from orchestrator.playbook.runner import PlayObserver, Runner
from tests.playbook.twins import PLAYS


def read(path, *extra, inventory=None, **options):
    loader, nodes = Loader(), (Node("gpu01", "gpu01.example", vars=inventory or {}),)
    plays = loader.playbook(path)
    variables = loader.extra_vars(extra)
    loader.vetting.finish(nodes)
    Runner(plays, Cluster(nodes), PlayOptions(extra_vars=variables, **options), PlayObserver())
    return plays


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def of(text, *extra, **options):
        (tmp_path / "p.yml").write_text(text)
        with pytest.raises(InputError) as caught:
            read(sources.playbook("p.yml"), *extra, **options)
        return f"{caught.value.message}\n{caught.value.fix}"

    return of


def with_task(task):
    return f"- hosts: all\n  tasks:\n    - debug:\n    - {task}\n"


@pytest.mark.parametrize(
    ("task", "what"),
    [
        ("service: name=ssh", '"service"'),
        ("community.general.ufw: {}", '"community.general.ufw"'),
        ("block: []", '"block"'),
        ("{command: ls, with_items: [1]}", '"with_items"'),
        ("{command: ls, notify: restart}", '"notify"'),
        ("{command: ls, no_log: true}", '"no_log"'),
        ("copy: {dest: a, content: b, seuser: c}", 'the argument "seuser" of copy'),
        ("command: ls warn=false", 'the argument "warn" of command'),
        ("file: {path: a, state: hard}", '"hard"'),
        ("apt: name=lib*", '"lib*"'),
        ("get_url: {url: 'http://a.example', dest: a, checksum: 'sha1:http://b.example'}", "sha1:http"),
        ("copy: {src: ., dest: a}", "copy of a folder"),
        ('copy: "{{ all }}"', "one template for all"),
        ("debug: msg={{ a|password_hash }}", 'the filter "password_hash"'),
        ("debug: msg={{ a|map('extract') }}", 'the filter "extract"'),
        ("debug: msg={{ a|selectattr('b', 'subset', c) }}", 'the test "subset"'),
        ("{debug: , when: a is exists}", 'the test "exists"'),
        ("debug: msg={{ lookup('env', 'HOME') }}", "lookup()"),
        ("debug: var={{ name }}", "a template in debug's var"),
        ("debug: var=ansible_default_ipv4.address", "the variable ansible_default_ipv4"),
        ("debug: var=ansible_facts['mounts']", "the variable ansible_mounts"),
        ("debug: var=hostvars[a].ansible_eth0", "the variable ansible_eth0"),
        ("set_fact: ansible_host=other", "setting ansible_host"),
        ("debug: {msg: !vault abc}", "the tag !vault"),
        ("debug: {msg: {1: a}}", "the key 1"),
    ],
)
def test_what_ansible_has_and_orch_lacks_is_refused_with_its_line(refusal, task, what):
    said = refusal(with_task(task))
    assert said.startswith("p.yml:4: ") and what in said and "is not supported" in said


@pytest.mark.parametrize("keyword", ["roles", "handlers", "serial", "vars_files", "pre_tasks", "connection"])
def test_other_keywords_of_plays_are_refused(refusal, keyword):
    assert f'p.yml:2: "{keyword}" is not supported' in refusal(f"- hosts: all\n  {keyword}: []\n")


@pytest.mark.parametrize(
    ("task", "what"),
    [
        ("comand: ls", 'Did you mean "command"?'),
        ("name: nothing", "has no module"),
        ("{command: ls, shell: ls}", "has command and shell"),
        ("copy: {dest: a}", "copy needs src or content"),
        ("copy: {dest: a, src: lost}", "lost"),
        ("lineinfile: {path: a, line: b, regexp: '('}", "not a regular expression"),
        ("lineinfile: {path: a, regexp: b}", "lineinfile needs line"),
        ("file: {path: a, mode: rwx}", "neither octal"),
        ("file: path=a b", '"b" is not of the form key=value'),
        ("shell: echo it's", "is not closed"),
        ("command: true", "put it in quotes"),
        ("debug: msg={{ a + }}", "invalid template"),
        ("{debug: , when: '{{ a }} > 1'}", "Leave out the {{ }}"),
        ("{debug: , loop: names}", "loop must be a list"),
        ("{debug: , become: maybe}", "become must be true or false"),
        ("{debug: , register: a-b}", "cannot name a variable"),
    ],
)
def test_mistakes_are_named_with_their_line(refusal, task, what):
    said = refusal(with_task(task))
    assert said.startswith("p.yml:4: ") and what in said


def test_several_mistakes_are_reported_at_once(refusal):
    said = refusal(with_task("service:\n    - yum:") + "- hosts: all\n  roles: []\n")
    assert all(f"p.yml:{line}: " in said for line in (4, 5, 7))


def test_a_template_file_is_checked_with_its_own_lines(refusal, tmp_path):
    (tmp_path / "t.j2").write_text("a\n{{ b | ipaddr }}\n")
    assert 't.j2:2: the filter "ipaddr"' in refusal(with_task("template: src=t.j2 dest=a"))


def test_inventory_variables_count_only_where_they_are_read(refusal, tmp_path):
    inventory = {"a": "{{ b }}", "b": "{{ lookup('env', 'X') }}"}
    assert "the inventory's b for gpu01: lookup()" in refusal(with_task("debug: var=a"), inventory=inventory)
    (tmp_path / "p.yml").write_text(with_task("debug: var=c"))
    assert read(tmp_path / "p.yml", inventory=inventory)


@pytest.mark.parametrize(
    ("text", "options", "what"),
    [
        ("", {}, "there is no play"),
        ("hosts: all", {}, "a list of plays"),
        ("- command: ls", {}, "this is a task"),
        ("- tasks: []", {}, "has no hosts"),
        ("- hosts: gpu1", {}, "no play matches a node"),
        ("- hosts: '{{ target }}'", {}, "'target' is undefined"),
        ("- import_playbook: p.yml", {}, "without end"),
        ("- import_playbook: lost.yml", {}, "there is no lost.yml"),
        ("- {hosts: all, tags: driver}", {"tags": frozenset({"drivers"})}, 'Did you mean "driver"?'),
        ("- hosts: all", {"limit": "gpu9"}, "no node or group matches"),
    ],
)
def test_a_playbook_that_would_do_nothing_is_a_mistake(refusal, text, options, what):
    assert what in refusal(text, **options)


@pytest.mark.parametrize("extra", ["word", "a='b", "{a: ", "[1]", "@", "@lost.yml", "a-b=1"])
def test_bad_extra_variables_are_refused(refusal, extra):
    assert refusal("- hosts: all", extra).startswith(("-e", "lost.yml"))


def test_mutated_playbooks_give_no_traceback(tmp_path):
    chance, refused = random.Random(1), 0
    texts = [(PLAYS / name).read_text() for name in ("tagged.yml", "steady.yml", "become.yml", "language.yml")]
    odd = [
        "[]",
        "{}",
        "",
        "~",
        "1",
        "true",
        "[[a]]",
        "{a: {b: c}}",
        '"{{"',
        '"{{ x }}"',
        "'\\U99999999'",
        "a=",
        "-1",
        "²",
    ]
    for folder in ("templates", "files"):
        (tmp_path / folder).symlink_to(PLAYS / folder)
    (tmp_path / "tagged.yml").write_text(texts[0])
    for _ in range(600):
        words = chance.choice(texts).split(" ")
        index = chance.choice([n for n in range(1, len(words)) if words[n - 1].endswith(":")])
        ending = words[index][len(words[index].rstrip(",}\n")) :]
        words[index] = chance.choice([chance.choice(odd) + ending, chance.choice(words)])
        (tmp_path / "p.yml").write_text(" ".join(words))
        try:
            read(tmp_path / "p.yml")
        except InputError as error:
            refused += 1
            assert ".yml:" in error.message
    assert 100 < refused < 600


@pytest.mark.parametrize(
    "mode", ["u+x", "go-rwx", "a=rX", "g=u,o-r", "u+s,g+s,+t", "ug=rw,o=", "+w", "u=rwx-w", "0750"]
)
@pytest.mark.parametrize("start", [0o640, 0o755])
def test_modes_are_read_as_chmod_reads_them(tmp_path, mode, start):
    path = tmp_path / "file"
    path.touch()
    path.chmod(start)
    subprocess.run(["chmod", mode, path], umask=0o022, check=True)
    assert modes.resolve(mode, start, umask=0o022) == path.stat().st_mode & 0o7777


@pytest.mark.parametrize(
    ("requirement", "met"),
    [
        ("Ms_Swift", True),
        ("ms-swift[all]>=4,<5", True),
        ("ms-swift==4.*", True),
        ("ms-swift~=4.5.0", False),
        ("swift", False),
    ],
)
def test_check_mode_judges_pip_requirements(requirement, met):
    assert pip.is_met(requirement, {"ms-swift": "4.6.0"}) is met


def test_distributions_have_ansibles_names():
    ubuntu = setup.distribution('ID=ubuntu\nID_LIKE=debian\nVERSION_ID="24.04"\nVERSION_CODENAME=noble\n', "trixie/sid")
    rocky = setup.distribution('ID="rocky"\nID_LIKE="rhel fedora"\nVERSION_ID="9.4"\nVERSION="9.4 (Blue Onyx)"\n', "")
    assert list(ubuntu.values()) == ["Ubuntu", "24.04", "24", "noble", "Debian", "apt"]
    assert list(rocky.values()) == ["Rocky", "9.4", "9", "Blue Onyx", "RedHat", "dnf"]
