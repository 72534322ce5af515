"""Builds the venv for a job's `requirements`, once for each hash. The job's own Python runs this, after `setup`.

The venv sees that Python's packages, so the node's or the image's torch is used, and not fetched again.
"""

from __future__ import annotations

import fcntl
import glob
import hashlib
import os
import re
import shutil
import site
import subprocess
import sys
from importlib import metadata
from shlex import quote
from typing import NoReturn

_KEPT = ("torch", "torchvision", "torchaudio")  # builds for one kind of GPU, which go together
_NAMES_A_BUILD = r"(?m)^(-i|--index-url|--extra-index-url)\W.*(/whl|rocm|cuda)|^torch\b.*[@+]|/torch-[^/]*\.whl"
# What may be a path: a whole requirement, a file of constraints, or the end of `name @ file:PATH`.
_LOCAL_PATH = r"(?m)^(?:(?:-c|--constraint)[ =]*|[^@\n]*@ *)?(?:file:(?://)?)?([^-\s;\[][^\s;\[]*)"
_GIT_URL = r"\bgit\+(\w+://[^/\s]*/[^@#\s;]+)(?:@([^#\s;]+))?"  # the repository, and its branch, tag or commit
_STAND_IN = "orch-stand-in"
_SCRIPT = """#!/bin/sh
'''exec' {python} "$0" "$@"
' '''
import sys
from {module} import {top}
if __name__ == "__main__":
    sys.exit({function}())
"""


def main(folder: str, packages: str, may_build: bool) -> None:
    """Prints the venv's path, if there is one. All else goes to stderr."""
    base = {_name(found): found for found in reversed(list(metadata.distributions(path=_base_folders())))}
    builds = {name: base[name].version for name in _KEPT if name in base}
    commits = [_commit(folder, url, ref, may_ask=may_build) for url, ref in re.findall(_GIT_URL, packages)]
    key = repr((packages, sys.prefix, sys.version, builds, _local_sources(packages) + "".join(commits)))
    venv = os.path.join(os.path.expanduser(folder), hashlib.sha256(key.encode()).hexdigest()[:16])
    if may_build and not os.path.exists(f"{venv}/ready"):
        os.makedirs(os.path.dirname(venv), exist_ok=True)
        with open(f"{venv}.lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # other runs, and nodes with the same home
            if not os.path.exists(f"{venv}/ready"):
                _build(venv, packages, base, {} if re.search(_NAMES_A_BUILD, packages) else builds)
    if os.path.exists(f"{venv}/ready"):
        print(venv)


def _local_sources(packages: str) -> str:
    """Tells apart the contents of the files and folders that the requirements name. Empty if they name none."""
    paths = re.findall(_LOCAL_PATH, packages)
    folders = [path for path in paths if os.path.isdir(path) and ("/" in path or path.startswith("."))]
    if folders or re.search(r"(?m)^(-e|--editable)", packages):
        return os.environ.get("ORCH_RUN_ID", os.getcwd())  # such a package belongs to one run's code
    digests = []
    for path in filter(os.path.isfile, paths):
        digest = hashlib.sha256()
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        digests.append(digest.hexdigest())
    return "".join(digests)


def _commit(folder: str, url: str, ref: str, *, may_ask: bool) -> str:
    """Returns the commit that a requirement's branch or tag stands for. It stays the same throughout a run."""
    if re.fullmatch(r"[0-9a-f]{40}", ref):
        return ""
    notes = os.path.join(os.path.expanduser(folder), "commits", hashlib.sha256(f"{url}@{ref}".encode()).hexdigest())
    run = os.environ.get("ORCH_RUN_ID", "no-run")
    run_note = f"{notes}/{run}"
    latest_note = f"{notes}/latest"
    is_settled = run != "no-run" and os.path.exists(run_note)
    if may_ask and not is_settled:
        os.makedirs(notes, exist_ok=True)
        commit = _ask_repository(url, ref)
        if commit is None:
            commit = _read(latest_note)
            print("orch: a git requirement's repository does not answer, so its last commit stays", file=sys.stderr)
        for note in (run_note, latest_note):
            draft = f"{note}.{os.urandom(4).hex()}"  # nodes may share this folder
            _write(draft, commit)
            os.replace(draft, note)
    return _read(run_note if os.path.exists(run_note) else latest_note)


def _ask_repository(url: str, ref: str) -> str | None:
    """Returns what git lists for the ref, which is nothing for a short commit id, or None without an answer."""
    argv = ["git", "ls-remote", os.path.expandvars(url), ref or "HEAD"]
    env = {**os.environ, "GIT_TERMINAL_PROMPT": "0"}
    try:
        return subprocess.check_output(
            argv, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True, timeout=20
        )
    except (OSError, subprocess.SubprocessError):
        return None


def _read(path: str) -> str:
    """Returns a file's text, or nothing if there is no such file."""
    if not os.path.exists(path):
        return ""
    with open(path, encoding="utf-8") as file:
        return file.read()


def _base_folders() -> list[str]:
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [folder for folder in (*user, *site.getsitepackages()) if os.path.isdir(folder)]


def _name(distribution: metadata.Distribution) -> str:
    return re.sub(r"[-_.]+", "_", distribution.metadata["Name"] or "").lower()


def _build(venv: str, packages: str, base: dict[str, metadata.Distribution], kept: dict[str, str]) -> None:
    uv, python = shutil.which("uv"), f"{venv}/bin/python"
    print(f"orch: installing the requirements into {venv}, with {'uv' if uv else 'pip'}", file=sys.stderr, flush=True)
    shutil.rmtree(venv, ignore_errors=True)
    _run(
        [uv, "venv", "-q", "-p", sys.executable, venv] if uv else [sys.executable, "-m", "venv", "--without-pip", venv]
    )
    (own,) = glob.glob(f"{glob.escape(venv)}/lib/*/site-packages")
    _write(f"{own}/orch-base.pth", "".join(f"import site; site.addsitedir({each!r})\n" for each in _base_folders()))
    _write(f"{venv}/kept.txt", "".join(f"{name}=={version}\n" for name, version in kept.items()))
    # Its paths start at the workdir, wherever the file lies.
    _write(
        f"{venv}/requirements.txt",
        re.sub(r"(?m)^(-c|--constraint|-f|--find-links)[ =]*(?![/ ]|\w+://)", _here, packages),
    )
    files = ["-r", f"{venv}/requirements.txt", "-c", f"{venv}/kept.txt"]
    fix = (
        f" orch keeps this Python's torch {kept['torch']}; for another, give its --index-url."
        if "torch" in kept
        else ""
    )
    if uv:
        _show_to_uv(own, base)
        _run([uv, "pip", "install", "-p", python, *files], fix)
        for mark in glob.glob(f"{glob.escape(own)}/*/{_STAND_IN}"):
            shutil.rmtree(os.path.dirname(mark))
    else:
        if "pip" not in base:
            _run([python, "-m", "ensurepip"], " Install uv or pip on the node.")
        _run([python, "-m", "pip", "install", "--disable-pip-version-check", "--progress-bar=off", *files], fix)
    installed = {_name(found): found for found in metadata.distributions(path=[own])}
    if "torch" in installed and not re.search(_NAMES_A_BUILD, packages) and _is_for_other_gpus(installed["torch"]):
        shutil.rmtree(venv)
        _fail("they bring a CUDA build of torch to AMD GPUs. Install ROCm's first, or give its --index-url.")
    _add_scripts(venv, [found for name, found in base.items() if name not in installed])
    _write(f"{venv}/ready", "")


def _here(option: re.Match[str]) -> str:
    return f"{option[1]} {os.getcwd()}/"


def _show_to_uv(own: str, base: dict[str, metadata.Distribution]) -> None:
    """uv sees only what is in the venv itself. These own no file, so it may replace one as it likes."""
    for name, found in base.items():
        folder, text = f"{own}/{name}-{found.version}.dist-info", found.read_text("METADATA")
        if text and re.fullmatch(r"\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[\w.]+)?", found.version):
            os.mkdir(folder)
            names = ("METADATA", "RECORD", _STAND_IN)
            record = "".join(f"{os.path.basename(folder)}/{each},,\n" for each in names)
            for each, content in zip(names, (text, record, "")):
                _write(f"{folder}/{each}", content)


def _is_for_other_gpus(torch: metadata.Distribution) -> bool:
    for_cuda = any(re.match(r"nvidia|cuda", need) for need in torch.requires or ())
    return for_cuda and os.path.exists("/dev/kfd") and not os.path.exists("/dev/nvidiactl")


def _add_scripts(venv: str, seen: list[metadata.Distribution]) -> None:
    """The other Python's own `torchrun` would start its workers without the venv."""
    for point in (point for found in seen for point in found.entry_points if point.group == "console_scripts"):
        module, _, function = point.value.partition("[")[0].replace(" ", "").partition(":")
        path = f"{venv}/bin/{point.name}"
        if function and "/" not in point.name and not os.path.exists(path):
            names = {"module": module, "top": function.partition(".")[0], "function": function}
            _write(path, _SCRIPT.format(python=quote(f"{venv}/bin/python"), **names))
            os.chmod(path, 0o755)


def _write(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)


def _run(argv: list[str], fix: str = "") -> None:
    if code := subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode:
        _fail(f"{' '.join(map(os.path.basename, argv[:3]))} ended with exit code {code}.{fix}")


def _fail(why: str) -> NoReturn:
    sys.exit(f"The requirements cannot be installed: {why}")
