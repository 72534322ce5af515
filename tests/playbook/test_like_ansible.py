"""Whatever orch accepts does what it does under the real ansible-playbook."""

import os

import pytest

from tests.playbook import stock
from tests.playbook.twins import PLAYS, Twins, snapshot
from tests.support.base import write

pytestmark = [pytest.mark.namespaces, pytest.mark.timeout(900)]

INVENTORY = """
gpu01
[workers]
gpu02 from_host="{{ inventory_hostname }}!"
gpu03
[all:vars]
from_group=inventory
from_inventory=7
"""
SYSTEM = "/run/t /home/trainer /home/visitor /etc/group /etc/sysctl.conf /etc/orch-* /usr/share/orch-test"
EVERYTHING = "/run/s /run/hello /etc/passwd /etc/group /etc/sysctl.d /var/lib/dpkg/status /var/lib/apt /home/steady"


@pytest.fixture(scope="module")
def twins(make_module_cluster):
    return Twins(make_module_cluster, 3, INVENTORY)


@pytest.fixture(scope="module")
def shelf(twins):
    folder = twins.ours.sandbox.folder / "stock"
    pool = folder / "debs"
    entries = [
        stock.deb(pool, "orch-one", "1.0", Depends="orch-needed", Recommends="orch-extra"),
        stock.deb(pool, "orch-one", "2.0", Depends="orch-needed"),
        stock.deb(pool, "orch-conf", "1.0", {"etc/orch-conf": "text", "DEBIAN/conffiles": "/etc/orch-conf\n"}),
        *(stock.deb(pool, f"orch-{name}", "1.0") for name in ("needed", "extra", "none", "steady")),
    ]
    write(pool / "Packages", "".join(entries))
    for name, version in (("alpha", "1.0"), ("alpha", "2.0"), ("beta", "1.0"), ("gamma", "1.0")):
        stock.wheel(folder / "wheels", name, version)
    history = """
        echo 1 > file; commit one; echo 2 > file; commit two; git tag -am first v1
        git checkout -qb side; echo side > file; commit side; git checkout -q main; echo 3 > file; commit three"""
    stock.repository(folder / "repo", history)
    os.utime(write(folder / "web/hello.txt", "hello"), (1e9, 1e9))
    stock.quick_venv(folder / "quick-venv")
    for host in (twins.ours[0], twins.theirs[0]):
        stock.throw_away_root(host, pool)
        stock.serve(host, folder / "web")
        host.run(f"{folder}/quick-venv /run/venv")
    return folder


def test_keywords_variables_and_templates(twins):
    report = twins.play("language.yml", "-e", "extra='from the line'", "-e", '{"typed": 1}')
    in_a_loop = next(task for task in report["tasks"] if task["name"] == "Nor in a loop")
    assert in_a_loop["nodes"][0]["result"]["results"][0]["msg"] == "{{ 6 * 7 }} <{{ 6 * 7 }}>"


@pytest.mark.parametrize(
    "flags",
    ["--tags a,c --limit workers -e target=gpu02", "--skip-tags outer", "--tags tagged --skip-tags b,always"],
)
def test_tags_and_limits(twins, flags):
    assert twins.play("tagged.yml", *flags.split())["tasks"]


def test_file_modules(twins, tmp_path):
    big = write(tmp_path / "big", os.urandom(9 << 20))
    twins.play("files.yml", "-e", f"big={big}")
    twins.same_files("/run/t")
    assert twins.ours[0].path("/run/t/big").read_bytes() == big.read_bytes()


def test_system_modules(twins, shelf):
    for host in twins.hosts:
        host.run("mkdir -p /run/t")
    twins.play("system.yml", "-e", f"stock={shelf}")
    twins.same_files(SYSTEM)


def test_paths_are_expanded(twins, shelf):
    assert twins.play("paths.yml", "-e", f"stock={shelf}")["recap"][0]["failed"] == 0
    twins.same_files("/run/p/copied", "/run/p/clone", "/run/p/got")


def test_check_changes_nothing_and_neither_does_a_second_run(twins, shelf):
    host, flags = twins.ours[0], ["-e", f"stock={shelf}"]
    for cluster in (twins.ours, twins.theirs):
        cluster[0].run("apt-get -q update")
    before = snapshot(host, EVERYTHING)
    assert twins.play("steady.yml", "--check", "--diff", *flags)["recap"][0]["changed"] == 13
    assert snapshot(host, EVERYTHING) == before

    def changed(*more):
        done = twins.ours.orch("play", PLAYS / "steady.yml", "-i", "hosts.ini", "--json", *flags, *more)
        return done.expect(0).json()["recap"][0]["changed"]

    assert changed() == 13
    after = snapshot(host, EVERYTHING)
    assert (changed(), changed("--check")) == (0, 0)
    assert snapshot(host, EVERYTHING) == after


def test_become_with_a_password(make_cluster):
    password = "correct horse"
    twins = Twins(make_cluster, 1, "gpu01", user="alice", sudo="password", password=password, key_login=True)
    for cluster in (twins.ours, twins.theirs):
        cluster.write("secret.yml", f"ansible_become_password: {password}")
    report = twins.play("become.yml", "-e", "@secret.yml")
    twins.same_files("/etc/orch-test")
    assert report["recap"][0]["changed"] == 5
    assert password not in str(report)

    typed = twins.ours.spawn("play", PLAYS / "become.yml", "-i", "hosts.ini", "-K", pty=True)
    typed.expect("sudo password: ")
    typed.sendline(password)
    shown = typed.read()
    assert typed.wait() == 0
    assert "Recap" in shown and password not in shown

    refused = twins.ours.orch("play", PLAYS / "become.yml", "-i", "hosts.ini").expect(1)
    assert "password" in refused.stdout and "failed=1" in refused.stdout
