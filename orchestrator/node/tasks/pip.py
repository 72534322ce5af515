"""`pip`."""

from __future__ import annotations

import os
import re
import shlex
import sys
from typing import Any

from .task import NodeTask

_VERBS = {
    "present": ["install"],
    "latest": ["install", "-U"],
    "forcereinstall": ["install", "-U", "--force-reinstall"],
    "absent": ["uninstall", "-y"],
}


def apply(task: NodeTask) -> dict[str, Any]:
    args, folder = task.args, task.path("chdir")
    venv = os.path.abspath(os.path.join(folder, task.path("virtualenv"))) if args.get("virtualenv") else ""
    created = bool(venv) and not os.path.exists(os.path.join(venv, "bin", "activate"))
    if created and task.check:
        return {"changed": True}
    if created:
        task.require([*map(task.expand, shlex.split(args["virtualenv_command"])), venv], cwd=folder, live=True)
    packages = [name + _pin(args.get("version")) for name in args.get("name", ())]
    if not packages and not args.get("requirements"):
        return {}
    pip = [os.path.join(venv, "bin", "pip")] if venv else _system_pip(task)
    if task.check:
        return {"changed": _would_change(task, pip, packages)}
    # pip reinstalls from a repository every time, so its own report would always say "changed".
    compares = args.get("requirements") or any(re.match(r"(git|hg|svn|bzr)\+", package) for package in packages)
    before = _installed(task, pip) if compares else None
    words = shlex.split(args.get("extra_args", "")) + ["-e"] * args["editable"]
    argv = [*pip, *_VERBS[args["state"]], *map(task.expand, words + (packages or ["-r", args["requirements"]]))]
    env = {"PIP_BREAK_SYSTEM_PACKAGES": "1"} if args["break_system_packages"] else {}
    if venv:
        env["PATH"] = f"{venv}/bin:{task.env.get('PATH', os.defpath)}"
    done = task.require(argv, cwd=folder or "/tmp", env=env, live=True)
    if args["state"] == "absent":
        changed = "Successfully uninstalled" in done["stdout"]
    else:
        changed = _installed(task, pip) != before if compares else "Successfully installed" in done["stdout"]
    shown = {name: args.get(name) for name in ("name", "version", "state", "requirements", "virtualenv")}
    return {**shown, "changed": changed or created, "cmd": argv, "stdout": done["stdout"], "stderr": done["stderr"]}


def _pin(version: str | None) -> str:
    if not version:
        return ""
    return version if version.lstrip()[:1] in "<>=!~" else f"=={version}"


def _system_pip(task: NodeTask) -> list[str]:
    if task.args.get("executable"):
        return [task.path("executable")]
    return ["pip3"] if task.tool([sys.executable, "-c", "import pip"])["rc"] else [sys.executable, "-m", "pip"]


def _installed(task: NodeTask, pip: list[str]) -> dict[str, str]:
    listing = task.require([*pip, "list", "--format=freeze", "--disable-pip-version-check"])["stdout"]
    return {_canonical(name): version for name, _, version in (line.partition("==") for line in listing.splitlines())}


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _would_change(task: NodeTask, pip: list[str], packages: list[str]) -> bool:
    state = task.args["state"]
    if task.args.get("extra_args") or task.args["editable"] or not packages or state == "latest":
        return True  # only pip could tell
    installed = _installed(task, pip)
    met = [is_met(package, installed) for package in packages]
    return any(met) if state == "absent" else state == "present" and not all(met)


def is_met(requirement: str, installed: dict[str, str]) -> bool:
    """Whether the installed version fits, judging by release numbers."""
    name = re.match(r"[\w.-]*", requirement)
    version = installed.get(_canonical(name[0] if name else ""))
    if version is None:
        return False
    clauses = re.findall(r"([<>]=?|[=!~]=)=?\s*([\w.*+]+)", requirement.partition(";")[0])
    return all(_holds(_release(version), operator, bound) for operator, bound in clauses)


def _release(version: str) -> list[int]:
    numbers = re.match(r"\d+(\.\d+)*", version)
    return [int(part) for part in numbers[0].split(".")] if numbers else []


def _holds(found: list[int], operator: str, bound: str) -> bool:
    wanted = _release(bound)
    have, want = (found + [0] * 8)[:8], (wanted + [0] * 8)[:8]
    if operator == "~=":
        return have >= want and have[: len(wanted) - 1] == wanted[:-1]
    equal = have[: len(wanted)] == wanted if bound.endswith("*") else have == want
    return {"==": equal, "!=": not equal, "<": have < want, "<=": have <= want, ">": have > want, ">=": have >= want}[
        operator
    ]
