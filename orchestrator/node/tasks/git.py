"""`git`."""

from __future__ import annotations

import os
from typing import Any

from .task import Failed, NodeTask

_NO_PROMPTS = {"GIT_TERMINAL_PROMPT": "0"}


def apply(task: NodeTask) -> dict[str, Any]:
    checkout = _Checkout(task)
    result = checkout.update() if os.path.exists(os.path.join(checkout.path, ".git")) else checkout.clone()
    task.note_diff(
        checkout.path, f"commit {result['before']}\n" * bool(result["before"]), f"commit {result['after']}\n"
    )
    return result


class _Checkout:
    def __init__(self, task: NodeTask) -> None:
        self.task = task
        self.path = os.path.abspath(task.path("dest"))
        self.version: str = task.args["version"]
        self.repo: str = task.path("repo")
        if self.repo.startswith("/"):
            self.repo = f"file://{self.repo}"  # git ignores --depth for a plain path
        self.depth = ["--depth", str(task.args["depth"])] if task.args.get("depth") else []
        if self.version.startswith("-"):
            raise Failed(f'"{self.version}" is not a branch, a tag or a commit')

    def clone(self) -> dict[str, Any]:
        branch, tag, commit = self._ask_remote()
        if self.task.check:
            return {"changed": True, "before": None, "after": commit}
        shallow = [*self.depth, "--branch", branch or tag] if self.depth and (branch or tag) else []
        self.task.require(["git", "clone", *shallow, "--", self.repo, self.path], env=_NO_PROMPTS, live=True)
        self._switch(branch, tag)
        return {"changed": True, "before": None, "after": self._git("rev-parse", "HEAD")}

    def update(self) -> dict[str, Any]:
        before = self._git("rev-parse", "HEAD")
        if not self.task.args["update"]:
            return {"before": before, "after": before}
        edited = bool(self._git("status", "--porcelain", "--untracked-files=no"))
        if edited and not self.task.args["force"]:
            raise Failed(f"Local modifications exist in the destination: {self.path} (force=no).", before=before)
        moved = _bare(self._git("ls-remote", "--get-url", "origin")) != _bare(self.repo)
        branch, tag, after = self._ask_remote()
        submodules = self._submodules()
        if not self.task.check:
            if moved:
                self._git("remote", "set-url", "--", "origin", self.repo)
            self._fetch(branch, tag)
            self._switch(branch, tag)
            after = self._git("rev-parse", "HEAD")
        changed = edited or moved or not before.startswith(after) or submodules != self._submodules()
        return {"changed": changed, "before": before, "after": after, "remote_url_changed": moved}

    def _git(self, *words: str, live: bool = False) -> str:
        output: str = self.task.require(["git", *words], cwd=self.path, env=_NO_PROMPTS, live=live)["stdout"]
        return output.strip()

    def _ask_remote(self) -> tuple[str, str, str]:
        """What `version` names there: a branch or a tag or neither, and its commit."""
        heads, tags = f"refs/heads/{self.version}", f"refs/tags/{self.version}"
        wanted = ["HEAD"] if self.version == "HEAD" else [heads, tags, tags + "^{}"]
        listing = self.task.require(["git", "ls-remote", "--symref", "--", self.repo, *wanted], env=_NO_PROMPTS)
        rows = [line.split("\t") for line in listing["stdout"].splitlines()]
        refs = {name: value for value, name in rows if not value.startswith("ref: ")}
        if self.version == "HEAD":
            default = next((value for value, name in rows if name == "HEAD"), "").partition("ref: refs/heads/")[2]
            return default, "", refs.get("HEAD", "HEAD")
        if heads in refs:
            return self.version, "", refs[heads]
        if tags in refs:
            return "", self.version, refs.get(tags + "^{}", refs[tags])
        return "", "", self.version

    def _fetch(self, branch: str, tag: str) -> None:
        force = ["--force"] if self.task.args["force"] else []
        if not self.depth:
            self._git("fetch", "--tags", *force, "origin", "+refs/heads/*:refs/remotes/origin/*", live=True)
        elif branch:
            self._git("fetch", *self.depth, "origin", f"+refs/heads/{branch}:refs/remotes/origin/{branch}", live=True)
        else:
            self._git(
                "fetch", *self.depth, "origin", f"+refs/tags/{tag}:refs/tags/{tag}" if tag else self.version, live=True
            )

    def _switch(self, branch: str, tag: str) -> None:
        if branch:
            self._git("checkout", "--force", "-B", branch, f"refs/remotes/origin/{branch}", "--")
        else:
            self._git("checkout", "--force", f"refs/tags/{tag}" if tag else self.version, "--")
        if self._has_submodules():
            self._git("submodule", "sync")
            force = ["--force"] if self.task.args["force"] else []
            self._git("submodule", "update", "--init", "--recursive", *force, live=True)

    def _has_submodules(self) -> bool:
        return bool(self.task.args["recursive"]) and os.path.exists(os.path.join(self.path, ".gitmodules"))

    def _submodules(self) -> str:
        return self._git("submodule", "status") if self._has_submodules() else ""


def _bare(url: str) -> str:
    return url[len("file://") :] if url.startswith("file://") else url
