"""Our reading of ssh_config, with `ssh -G` as the judge."""

import re
import subprocess

import pytest

from orchestrator.inventory.model import Node
from orchestrator.remote.access import Failure
from orchestrator.remote.ssh.config import Config
from orchestrator.remote.ssh.target import resolve
from tests.support import need

FILES = {
    "config": """
# a comment
Include {folder}/conf.d/*.conf {folder}/absent
Host gpu0? !gpu09
    HostName %h.Cluster.example
    User=alice
    port = 2222 # trailing words
    IdentityFile "/keys/with space"
    IdentitiesOnly yes
Host rented
    Hostname 192.0.2.7
    ProxyJump ops@gate.example:2200
    ProxyCommand never used
    HostKeyAlias Rented-1
    ConnectTimeout 1m30s
Host tunnel
    ProxyCommand nc -X connect "proxy.example:80" tunnel 22
    ProxyJump never.example
Host direct.inner
    ProxyJump none
Host *.inner
    ProxyJump gate.example
    Include {folder}/inner
Match host *.cluster.example user alice
    StrictHostKeyChecking accept-new
    UserKnownHostsFile /kh/%h /kh/second
Match originalhost gpu09,other !user alice
    User bob
Match originalhost tested exec "test %n = tested"
    Port 4000
Match exec false
    Port 1
Match final host 192.0.2.*
    User last
Host *
    IdentityFile /keys/all
    User nobody-else
    HashKnownHosts yes
""",
    "conf.d/10.conf": "Host early gpu02\r\n\tPort 1022\r\n\tStrictHostKeyChecking no\r\n",
    "conf.d/20.conf": "HOST early\n Port 9\n user 'carol'\n",
    "inner": "Port 2022\nHost *\n ConnectTimeout 7\n",
}
HOSTS = ["gpu01", "gpu02", "gpu09", "GPU03", "early", "rented", "tunnel", "a.inner", "direct.inner", "tested", "x"]


@pytest.fixture(params=["read by orch", "read by ssh"])
def config_file(tmp_path, request):
    (tmp_path / "conf.d").mkdir()
    for name, text in FILES.items():
        if request.param == "read by orch":
            text = re.sub(r"Match .*\n( .*\n)*", "", text)
        (tmp_path / name).write_text(text.replace("{folder}", str(tmp_path)))
        (tmp_path / name).chmod(0o600)
    return tmp_path / "config"


def target(file, host, **keys):
    return resolve(Config(str(file), "/dev/null"), Node(host, host, **keys))


@pytest.mark.parametrize("user", [None, "dave"])
def test_settings_are_those_that_ssh_would_use(config_file, user):
    for host in HOSTS:
        argv = [need("ssh"), "-G", "-F", config_file, *(["-l", user] if user else []), host]
        pairs = [line.split(" ", 1) for line in subprocess.check_output(argv, text=True).splitlines()]
        theirs, ours = dict(pairs), target(config_file, host, user=user)
        assert (ours.host, str(ours.port), ours.user) == (theirs["hostname"], theirs["port"], theirs["user"]), host
        assert list(ours.key_files) == [value for key, value in pairs if key == "identityfile"], host
        assert ours.only_key_files == (theirs["identitiesonly"] == "yes"), host
        assert ours.strictness == theirs["stricthostkeychecking"].replace("false", "no"), host
        assert f"{ours.connect_timeout or 0:g}" == theirs["connecttimeout"].replace("none", "0"), host
        assert ours.proxy_command == theirs.get("proxycommand"), host
        assert bool(ours.jump) == ("proxyjump" in theirs), host
        assert ours.known_as == theirs.get("hostkeyalias", ours.known_as), host
        if theirs["userknownhostsfile"].startswith("/kh"):
            assert list(ours.user_known_hosts) == theirs["userknownhostsfile"].split(), host


def test_a_chain_of_jump_hosts_is_entered_from_its_first(config_file):
    last = target(config_file, "x", jump="early,root@[2001:db8::1]:23").jump
    assert (last.user, last.host, last.port) == ("root", "2001:db8::1", 23)
    assert (last.jump.user, last.jump.port, last.jump.jump) == ("carol", 1022, None)


def test_a_jump_host_for_every_host_is_not_its_own(tmp_path):
    (tmp_path / "config").write_text("ProxyJump gate.example\n")
    jump = target(tmp_path / "config", "x").jump
    assert (jump.host, jump.jump) == ("gate.example", None)


@pytest.mark.parametrize("line", ["Match all", "Include %d/more", "CanonicalizeHostname yes", r"User a\\b"])
def test_a_line_that_only_ssh_reads_is_named_where_there_is_no_ssh(tmp_path, monkeypatch, line):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "config").write_text("Port 2 # plain\n")
    assert target(tmp_path / "config", "x").port == 2
    (tmp_path / "config").write_text(f"Port 2\n{line}\n")
    with pytest.raises(Failure, match="config:2 needs ssh"):
        target(tmp_path / "config", "x")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('Host x\n User "alice\n', "config line 2: invalid quotes"),
        ("Port\n", "config line 1: no argument"),
        ("Port 99999\n", "is not a port"),
        ("Match host\n", "config line 1: Bad Match"),
        ("Include {file}\n", "circle"),
        ("Host x\n ProxyJump y\nHost y\n ProxyJump x\n", "circle"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, words):
    (tmp_path / "config").write_text(text.format(file=tmp_path / "config"))
    with pytest.raises(Failure, match=words):
        target(tmp_path / "config", "x")


@pytest.mark.parametrize("keys", [{"user": "a;b"}, {"user": "$(b)"}, {"user": "-oX"}, {"jump": "a`b`"}])
def test_a_name_with_shell_syntax_never_reaches_a_proxy_command(config_file, keys):
    with pytest.raises(Failure, match="cannot be the name|invalid hostname"):
        target(config_file, "tunnel", **keys)
