"""A test host: a real sshd, in namespaces or on loopback."""

import getpass
import os
import socket
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import janitor
from .base import SYSTEM_PATH, need, wait_for, write
from .commands import run
from .machine import Machine
from .sandbox import quote

USER_ID = 4242


@dataclass(frozen=True)
class HostOptions:
    user: str | None = None
    sudo: bool | str = False  # True, or "password"
    shell: str = "bash"
    password: str | None = None  # the account's; it replaces the key unless `key_login` is true
    key_login: bool | None = None
    read_only_home: bool = False
    docker0: bool = True
    sshd: Mapping[str, object] = field(default_factory=dict)
    hide: Sequence[str] = ()
    programs: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    hardware: object = None


def make_key(path):
    """Write a key pair, and return the public half."""
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run([need("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path], check=True)
    return path.with_name(f"{path.name}.pub").read_text().strip()


def accounts(home, options):
    """The files of /etc that describe a machine's users."""
    user, shell = options.user or "root", need(options.shell)
    secret = "*"
    if options.password:
        argv = [need("openssl"), "passwd", "-6", "-stdin"]
        secret = subprocess.check_output(argv, input=options.password, text=True).strip()
    users = {"root": (0, home, shell), "sshd": (101, "/run/sshd", "/bin/false"), "nobody": (65534, "/", "/bin/false")}
    if user != "root":
        users |= {"root": (0, home.parent / "root-home", "/bin/sh"), user: (USER_ID, home, shell)}
    groups = Path("/etc/group").read_text() + (f"{user}:x:{USER_ID}:\n" if user != "root" else "")
    rule = f"{user} ALL=(ALL) {'' if options.sudo == 'password' else 'NOPASSWD: '}ALL\n" if options.sudo else ""
    return {
        "passwd": "".join(f"{name}:x:{id}:{id}::{folder}:{sh}\n" for name, (id, folder, sh) in users.items()),
        "shadow": "".join(f"{name}:{secret if name == user else '*'}:20000::::::\n" for name in users),
        "group": groups,
        "sudoers": f'Defaults secure_path="{SYSTEM_PATH}"\nroot ALL=(ALL) ALL\n{rule}',
    }


def _free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class Host(Machine):
    def __init__(self, sandbox, name, switch, options):
        super().__init__(sandbox, name, switch)
        self.options = options
        self.user = options.user or getpass.getuser()
        self.port = int(options.sshd.get("Port", 22)) if switch else _free_port()
        self.sshd_log = self.folder / "sshd.log"
        self.authorized_keys = self.folder / "authorized_keys"
        self.public_key = None
        self._sshd = None

    def start(self, login_key, hosts_file):
        options = self.options
        self.public_key = make_key(self.folder / "host_key")
        by_key = not options.password if options.key_login is None else options.key_login
        write(self.authorized_keys, f"{login_key}\n" if by_key else "")
        if self.enter:
            self.boot({**accounts(self.home, options), "hosts": hosts_file}, options.docker0)
        elif os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        if self._as_user():
            os.chown(self.home, USER_ID, USER_ID)
            (self.home.parent / "root-home").mkdir(exist_ok=True)
        if options.hardware:
            self.install(options.hardware)
        self.hide(*options.hide)
        for name, script in options.programs.items():
            self.program(name, script)
        for path, text in options.files.items():
            self.put(path, text)
        if options.read_only_home:
            self.namespace.sh(f"mount --bind -o ro {quote(self.home)} {quote(self.home)}")
        self.start_sshd()

    def install(self, hardware):
        """Give the host simulated GPUs and HCAs, once. See hardware.py."""
        hardware.install(self)

    def write(self, path, content, mode=0o644):
        """Write a file under the home, as the login user."""
        file = write(self.home / path, content, mode)
        if self._as_user():
            for part in (file, *file.parents):
                if part.is_relative_to(self.home):
                    os.chown(part, USER_ID, USER_ID)
        return file

    # Commands

    def _login_env(self):
        path = SYSTEM_PATH if self.enter else f"{self.bin}:{SYSTEM_PATH}"
        return {"HOME": str(self.home), "PATH": path, "USER": self.user, "LANG": "C.UTF-8"}

    def _as_user(self):
        if self.options.user in (None, "root"):
            return []
        return ["setpriv", f"--reuid={USER_ID}", f"--regid={USER_ID}", "--init-groups"]

    def _argv(self, script, root):
        return [*self.enter, *([] if root else self._as_user()), "bash", "--norc", "-c", f"cd || exit\n{script}"]

    def run(self, script, *, check=True, root=False, input=None, timeout=120):
        """Run bash text in the login user's home, without SSH."""
        result = run(self._argv(script, root), env=self._login_env(), input=input, timeout=timeout)
        assert not (check and result.code), result
        return result

    def spawn(self, script, *, root=False):
        """Start bash text in the background; returns a Popen."""
        return self.sandbox.start(self._argv(script, root), env=self._login_env())

    def processes(self):
        """What runs here besides sshd; each has `pid`, `parent`, `name` and `command`."""
        return [process for process in self.all_processes() if not process.name.startswith("sshd")]

    # sshd

    def _sshd_config(self):
        env = self._login_env()
        settings = {
            "Port": self.port,
            "HostKey": self.folder / "host_key",
            "PidFile": self.folder / "sshd.pid",
            "AuthorizedKeysFile": self.authorized_keys,
            "StrictModes": "no",
            "UsePAM": "no",
            "PermitRootLogin": "yes",
            "PasswordAuthentication": "yes" if self.options.password else "no",
            "KbdInteractiveAuthentication": "no",
            "PrintMotd": "no",
            "Subsystem": "sftp internal-sftp",
            "SetEnv": " ".join(f"{name}={value}" for name, value in env.items()),
        }
        if not self.enter:
            # The account is the real one, so leave its home and its start-up files behind.
            force = 'cd && exec bash --norc -c "${SSH_ORIGINAL_COMMAND:-exec bash --norc}"'
            settings |= {"ListenAddress": "127.0.0.1", "ForceCommand": force}
        return "".join(f"{key} {value}\n" for key, value in {**settings, **self.options.sshd}.items())

    def start_sshd(self):
        config = write(self.folder / "sshd_config", self._sshd_config())
        pid_file = self.folder / "sshd.pid"
        pid_file.unlink(missing_ok=True)
        argv = [*self.enter, need("sshd"), "-D", "-f", config, "-E", self.sshd_log]
        self._sshd = self.sandbox.start(argv, env=self._login_env(), stdout=subprocess.DEVNULL)
        wait_for(lambda: pid_file.exists() or self._sshd.poll() is not None, what=f"sshd on {self.name}")
        if self._sshd.poll() is not None:
            raise RuntimeError(f"sshd on {self.name} did not start: {self.sshd_log.read_text()}")

    def stop_sshd(self):
        """Refuse new connections. Those that are open live on."""
        self._sshd.kill()
        self._sshd.wait()

    def drop_ssh(self):
        """Cut every open SSH connection. sshd goes on listening."""
        sessions = [p for p in self.all_processes() if p.name.startswith("sshd") and p.pid != self._sshd.pid]
        rounds = iter([sessions])
        janitor.kill_all(lambda: next(rounds, None))

    def kill(self):
        """Cut the power: the links go dark first, so peers hear nothing, then every process dies."""
        if self.enter:
            self.link_down()
        janitor.kill_all(self.all_processes)

    def revive(self):
        """Boot again after `kill`, with the same disk and a new boot id."""
        if self.enter:
            self.new_boot_id()
            self.link_up()
        self.start_sshd()
