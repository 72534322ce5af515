"""A folder and namespaces that end with the process that made them, even if it is killed."""

import functools
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from . import janitor
from .base import SYSTEM_PATH, Unavailable

TOOL_ENV = {"PATH": SYSTEM_PATH}


@functools.cache
def why_no_namespaces():
    """None where test hosts can have namespaces, else the reason."""
    if os.environ.get("ORCH_TEST_NO_NAMESPACES"):
        return "ORCH_TEST_NO_NAMESPACES is set"
    if sys.platform != "linux" or os.geteuid() != 0:
        return "they take root on Linux"
    trial = """
        ip link add v0 type veth peer name v1; ip link add br0 type bridge; mount -t sysfs sysfs /sys
        mkdir upper work; mount -t overlay overlay -o lowerdir=/etc,upperdir=upper,workdir=work /etc
    """
    with tempfile.TemporaryDirectory() as folder:
        argv = ["env", "unshare", "--net", "--mount", "--uts", "sh", "-ec", trial]
        done = subprocess.run(argv, cwd=folder, env=TOOL_ENV, capture_output=True, text=True)
    return (done.stderr.strip() or "a trial failed") if done.returncode else None


def require_namespaces(purpose="this test"):
    if reason := why_no_namespaces():
        raise Unavailable(f"{purpose} needs namespaces: {reason}")


class Sandbox:
    def __init__(self):
        # In /tmp, since a socket's path holds about 100 bytes and other users must be able to enter.
        self.folder = Path(tempfile.mkdtemp(prefix="orch-", dir="/tmp")).resolve()
        self.folder.chmod(0o755)
        self._children = []
        self.on_close = []
        argv = [sys.executable, "-I", "-S", janitor.__file__, self.folder]
        self._janitor = subprocess.Popen(argv, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)

    def start(self, argv, **options):
        """A child in a session of its own, which `close` ends and reaps."""
        options = {"stdin": subprocess.DEVNULL, "env": {**TOOL_ENV, "HOME": str(self.folder)}, **options}
        child = subprocess.Popen([str(word) for word in argv], start_new_session=True, **options)
        self._children.append(child)
        return child

    def watch(self, pid):
        self._janitor.stdin.write(b"%d\n" % pid)

    def close(self):
        while self.on_close:
            self.on_close.pop()()
        self._janitor.stdin.close()
        self._janitor.wait()
        for child in self._children:
            child.kill()
            child.wait()


class Namespace:
    """Network, mount and UTS namespaces. A sleeping process holds them, so they have no name to clash."""

    def __init__(self, sandbox):
        argv = ["unshare", "--net", "--mount", "--uts", "sh", "-c", "echo; exec sleep infinity >&- 2>&-"]
        holder = sandbox.start(argv, stdout=subprocess.PIPE)
        with holder.stdout:
            if not holder.stdout.readline():
                raise RuntimeError("unshare could not make namespaces")
        self.pid = holder.pid
        sandbox.watch(self.pid)
        self.id = os.readlink(f"/proc/{self.pid}/ns/net")
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts"]

    def sh(self, script, input=""):
        """Run set-up commands as root, and raise if one fails."""
        argv = [*self.enter, "sh", "-ec", script]
        done = subprocess.run(argv, input=input, env=TOOL_ENV, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"test cluster set-up failed: {done.stderr}\n{script}")
        return done.stdout

    def ip(self, commands):
        if commands:
            self.sh("ip -batch -", input="\n".join(commands) + "\n")


def quote(path):
    return shlex.quote(str(path))
