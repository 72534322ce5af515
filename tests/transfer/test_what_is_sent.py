"""`sync` sends what git would, keeps secrets at home, and makes links work."""

import json
import os
import random
import subprocess
from dataclasses import replace

import pytest

from orchestrator.inventory.model import Node
from orchestrator.node import private
from orchestrator.transfer import contents, snapshot
from tests.support import need
from tests.transfer.trees import harvest, job, plant, sent, sync


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return folder


@pytest.fixture(params=["with git", "without git"])
def git(request, monkeypatch):
    """Runs git for the test. In the second case, orch itself finds no git."""
    program = need("git")
    env = dict(os.environ)
    if request.param == "without git":
        monkeypatch.setenv("PATH", "/absent")

    def run(folder, *words):
        settings = ["-c", "user.name=test", "-c", "user.email=test@host.example", "-c", "protocol.file.allow=always"]
        return subprocess.check_output([program, "-C", folder, *settings, *words], text=True, env=env)

    return run


def new_key(folder, *flags):
    path = folder / os.urandom(4).hex()
    subprocess.run([need("ssh-keygen"), "-q", "-t", "ecdsa", "-N", "", "-f", path, *flags], check=True)
    return path.read_text()


@pytest.mark.slow
def test_what_is_left_out_is_what_git_ignores(tmp_path, home, git):
    patterns = (
        "a b/ /a *.o !*.o !a !b/ * !*/ b/* b/** **/a a/b b/**/x.o !x.o ?.o [ab] \\#c #c /b/a/ !/b a/*/ **".split()
    )
    names = ["x.o", "#c", "a/x.o", "a/a", "a/b/x.o", "a/b/y", "b/y", "b/b", "b/a/a", "b/a/x.o", "b/a/b/y.o"]
    places = [".git/info/exclude", ".gitignore", "a/.gitignore", "b/.gitignore", "b/a/.gitignore"]
    git(plant(tmp_path, dict.fromkeys(names, "")), "init", "-q")
    chance = random.Random(1)
    for _ in range(150):
        rules = {place: chance.choice(["\n", " \n", "\r\n"]).join(chance.sample(patterns, 3)) for place in places}
        plant(tmp_path, rules)
        plant(home, {".config/git/ignore": chance.choice(patterns)})
        (tmp_path / ".git/index").unlink(missing_ok=True)
        git(tmp_path, "add", "-f", "--", *chance.sample(names, chance.randrange(1, 4)))
        assert sent(tmp_path) == set(git(tmp_path, "ls-files", "-c", "-o", "--exclude-standard").split()), rules


def test_the_users_own_ignore_file_counts_and_empty_folders_arrive(tmp_path, home, git, fleet_in):
    plant(home, {".gitconfig": '[core]\n\texcludesFile = "~/my ignores"\n', "my ignores": "*.log\n"})
    project = plant(tmp_path / "project", {"train.py": "", "logs/old.log": ""})
    git(project, "init", "-q")
    sync(fleet_in(tmp_path / "node"), job(project))
    assert harvest(tmp_path / "node") == {"train.py": ""} and (tmp_path / "node/logs").is_dir()


def test_submodules_and_nested_repositories_have_their_own_rules(tmp_path, git):
    library = plant(tmp_path / "library", {".gitignore": "*.json\n", "tracked.json": "", "lib.py": ""})
    git(library, "init", "-q")
    git(library, "add", "-f", ".")
    git(library, "commit", "-qm", "first")
    project = plant(tmp_path / "project", {".gitignore": "*.py\nvendor/\n"})
    git(project, "init", "-q")
    git(project, "submodule", "-q", "add", str(library), "module")
    git(project, "clone", "-q", str(library), "nested")
    git(project, "clone", "-q", str(library), "vendor")
    plant(project, {"module/result.json": "", "nested/result.json": "", "scratch.py": ""})
    inner = {f"{folder}/{name}" for folder in ("module", "nested") for name in (".gitignore", "tracked.json", "lib.py")}
    assert sent(project) == {".gitignore", ".gitmodules", *inner}


def test_an_ignored_folder_sends_its_tracked_files_and_all_when_named(tmp_path, git):
    git(plant(tmp_path, {".gitignore": "data/\n", "data/small/labels": "", "data/big": ""}), "init", "-q")
    git(tmp_path, "add", "-f", "data/small/labels")
    assert sent(tmp_path) == {".gitignore", "data/small/labels"}
    assert sent(tmp_path, "data") == {"data/small/labels", "data/big"}
    assert sent(tmp_path, "data/small") == {"small/labels"}


def test_private_files_stay_unless_named_and_one_line_says_so(tmp_path, home, heard):
    key = new_key(home)
    secret = {
        **dict.fromkeys([".env", "deep/.env.local", ".netrc", "hidden/by-link"], "A=1"),
        "prod.env": "export HF_TOKEN=made-up-value",
        "notes.txt": key,
        "windows.pem": "\ufeff" + new_key(home, "-m", "PEM", "-N", "a phrase").replace("\n", "\r\n"),
        "account.json": json.dumps({"private_key": new_key(home, "-m", "PKCS8")}),
    }
    harmless = {
        ".env.example": "HF_TOKEN=put-yours-here",
        ".env.production": "-> hidden/by-link",
        "nccl.env": "NCCL_DEBUG=WARN\nHF_TOKEN=$MINE",
        "venv/.env/python": "",
        "parser.py": f'HEADER = "{key.splitlines()[0]}"',
    }
    plant(tmp_path, secret | harmless)
    assert sent(tmp_path, reporter=heard) == set(harmless)
    assert heard.lines == [
        "Not sent, as private: .env, .netrc, account.json and 5 more. To send one, name it in `sync`."
    ]
    assert sent(tmp_path, ".env", ".", "notes.txt") == {*harmless, ".env", "notes.txt"}


@pytest.mark.parametrize("file", ["in-inventory", "in-config", ".ssh/id_ecdsa", "for-jump"])
def test_a_login_key_is_not_sent_even_when_named(tmp_path, home, heard, file):
    plant(home, {name: new_key(home) for name in ("in-inventory", "in-config", ".ssh/id_ecdsa", "for-jump")})
    config = "Host b.example\n IdentityFile ~/in-config.pub\nHost jump.example\n IdentityFile ~/for-jump\n"
    plant(home, {".ssh/config": config})
    nodes = [
        Node("a", "a.example", key=str(home / "in-inventory"), jump="jump.example"),
        Node("b", "b.example"),
        Node("c", "c.example"),
    ]
    plant(tmp_path, {"renamed": (home / file).read_text(), "linked": f"-> {home / file}", "deploy": new_key(home)})
    assert sent(tmp_path, "renamed", "linked", "deploy", nodes=nodes, reporter=heard) == {"deploy"}
    assert heard.lines == ["Your SSH login key is never sent: linked, renamed."]


def test_the_stored_git_diff_has_no_secret(tmp_path, home, git):
    key = new_key(home)
    plant(tmp_path, {".env": "TOKEN=old-secret", "a/.env": "TOKEN=gone-secret", "was-key": key, "train.py": "one"})
    git(tmp_path, "init", "-q")
    git(tmp_path, "add", ".")
    git(tmp_path, "commit", "-qm", "first")
    plant(tmp_path, {".env": "TOKEN=new-secret", "was-key": "no more", "train.py": "two"})
    (tmp_path / "a/.env").unlink()
    taken = snapshot.take(job(tmp_path), nodes=())
    stored = b"".join(contents.get(digest) for digest in contents.digests())
    assert b"secret" not in stored and key.splitlines()[1].encode() not in stored
    assert (b"+two" in stored) == bool(taken.code.commit)


def test_an_earlier_releases_snapshot_loses_its_secrets(tmp_path, home, monkeypatch):
    login = plant(home, {"key": new_key(home)}) / "key"
    plant(tmp_path, {"train.py": "", "a/.env": "A=1", ".env.local": "A=2", "lab.pem": login.read_text()})
    with monkeypatch.context() as earlier:
        earlier.setattr(private, "looks_private", lambda path, content: False)
        old = replace(snapshot.read(snapshot.take(job(tmp_path, ".", ".env.local", "lab.pem"), ())), is_screened=False)
    screened, left_out = snapshot.screened(old, [Node("a", "a.example", key=str(login))])
    assert set(left_out) == {"a/.env", "lab.pem"}
    assert {item.entry.path for item in screened.items} == {"train.py", "a", ".env.local"}


def test_links_are_kept_followed_or_named(tmp_path, home, fleet_in, heard):
    plant(tmp_path, {"blobs/aa": "weights", "blobs/key": new_key(home), "common/util.py": ""})
    links = {
        "inside": "-> sub/file",
        "absolute": f"-> {tmp_path}/project/sub",
        "sub/round": "-> ../../project/sub/file",
        "model": "-> ../blobs/aa",
        "key": "-> ../blobs/key",
        "folder": "-> ../common",
        "loop": "-> loop",
        "sub/up": "-> ..",
        "system": "-> /usr/bin",
    }
    node = tmp_path / "node/work"
    sync(fleet_in(node), job(plant(tmp_path / "project", {"sub/file": "1", **links})), heard)
    del links["key"]
    assert harvest(node) == {**links, "sub/file": "1", "absolute": "-> sub", "sub/round": "-> file", "model": "weights"}
    assert "2 links point to nothing on a: folder -> ../common, loop -> loop" in heard.lines
    assert "folder/util.py" in sent(tmp_path / "project", ".", "folder")


def test_no_link_brings_in_an_ignored_file(tmp_path, git, fleet_in):
    files = {".gitignore": "local/\n", "local/token": "mine", "base.yml": "1"}
    project = plant(tmp_path / "project", {**files, "src/token": "-> ../local/token", "src/base": "-> ../base.yml"})
    git(project, "init", "-q")
    sync(fleet_in(tmp_path / "node"), job(project, "src"))
    assert harvest(tmp_path / "node") == {"src/token": "-> ../local/token", "src/base": "1"}


@pytest.mark.parametrize(
    ("path", "text", "is_private"),
    [
        ("prod.env", "DATABASE_URL=postgres://me:hunter2@db.example/runs", True),
        (".envrc", f"export HUB=hf_{'a' * 30}", True),
        ("train.env", "MAX_TOKENS=1000000\nHF_TOKEN_PATH=/run/secrets/hub\nEOS_TOKEN=endoftext", False),
        ("hosts", "gpu01 ansible_user=me ansible_password=hunter2", True),
        ("group_vars/all.yml", "ansible_become_pass: 'hunter2'", True),
        ("hosts.yml", "ansible_password: '{{ vaulted }}'\n# ansible_password: example", False),
        ("cache/huggingface/stored_tokens", "", True),
    ],
)
def test_settings_are_told_from_secrets_by_their_values_too(path, text, is_private):
    assert private.looks_private(path, text.encode()) == is_private


def test_copy_sends_a_login_key_that_is_named_and_warns(cluster):
    user = cluster.new_controller()
    user.inventory()
    copied = user.orch("copy", user.home / ".ssh/id_ed25519", "named-key", "--limit", "gpu01").expect()
    assert "the key that orch logs in with" in copied.stderr
    assert cluster[0].run("cat named-key; rm named-key").stdout == (user.home / ".ssh/id_ed25519").read_text()
