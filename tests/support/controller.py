"""The machine where orch is typed."""

import functools
import getpass
import itertools
import os

import yaml

from .base import SYSTEM_PATH, VENV_BIN, write
from .commands import Background, default_signals, run
from .machine import Machine
from .sandbox import Sandbox


class Controller(Machine):
    def __init__(self, sandbox, name, switch, nodes, defaults):
        super().__init__(sandbox, name, switch)
        self.names = list(nodes)
        self.cwd = self.home / "work"
        self.cwd.mkdir()
        self.orch_home = self.home / "orch-home"
        self.executable = VENV_BIN / "orch"
        self.env = {
            "HOME": str(self.home),
            "ORCH_HOME": str(self.orch_home),
            "PATH": f"{self.bin}:{VENV_BIN}:{SYSTEM_PATH}",
            "USER": getpass.getuser(),
            "LANG": "C.UTF-8",
        }
        if "ORCH_TEST_PYTHONPATH" in os.environ:  # another version of a library
            self.env["PYTHONPATH"] = os.environ["ORCH_TEST_PYTHONPATH"]
        self._defaults = defaults
        self._numbers = itertools.count(1)

    def write(self, path, content, mode=0o644):
        """Write a file under the folder that commands run in."""
        return write(self.cwd / path, content, mode)

    def inventory(self, job=None, nodes=None, defaults=None, **more):
        """Write a new inventory and return its path. The newest is also ./inventory.yml, orch's default."""
        parts = {"defaults": {**self._defaults, **(defaults or {})}, "nodes": nodes or self.names, "job": job, **more}
        text = yaml.safe_dump({key: part for key, part in parts.items() if part}, sort_keys=False)
        self.write("inventory.yml", text)
        return self.write(f"inventory-{next(self._numbers)}.yml", text)

    def command(self, argv, env=None, cwd=None):
        """The argv, env and cwd that run a program here. A value of None in `env` unsets the variable."""
        cwd = str(self.cwd / (cwd or ""))
        enter = [*self.enter, "env", "-C", cwd] if self.enter else []
        env = {name: str(value) for name, value in {**self.env, **(env or {})}.items() if value is not None}
        return [*enter, *map(str, argv)], env, cwd

    def run(self, argv, *, env=None, cwd=None, input=None, timeout=120):
        argv, env, cwd = self.command(argv, env, cwd)
        return run(argv, env=env, cwd=cwd, input=input, timeout=timeout)

    def orch(self, *args, **options):
        return self.run([self.executable, *args], **options).without_traceback()

    def popen(self, argv, *, env=None, cwd=None, **options):
        """A bare Popen, for tests that handle the pipes themselves."""
        argv, env, cwd = self.command(argv, env, cwd)
        return self.sandbox.start(argv, env=env, cwd=cwd, preexec_fn=default_signals, **options)

    def spawn(self, *args, env=None, cwd=None, pty=False, size=(24, 80)):
        """Start orch in the background; with `pty`, on a terminal, as a `pexpect.spawn`."""
        if not pty:
            return Background(functools.partial(self.popen, [self.executable, *args], env=env, cwd=cwd), self.folder)
        import pexpect

        argv, env, cwd = self.command([self.executable, *args], {"TERM": "xterm-256color", **(env or {})}, cwd)
        text = {"encoding": "utf-8", "codec_errors": "replace"}
        return pexpect.spawn(
            argv[0], argv[1:], env=env, cwd=cwd, dimensions=size, timeout=120, preexec_fn=default_signals, **text
        )

    def processes(self):
        return self.all_processes()


class Local(Controller):
    """A controller whose nodes are `connection: local`: no sshd and no namespaces."""

    def __init__(self, nodes=("node1", "node2")):
        super().__init__(Sandbox(), "local", None, nodes, {"connection": "local", "nic": "lo"})

    def close(self):
        self.sandbox.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
