"""What hosts and controllers share: a home, namespaces, private files, and links that can be harmed."""

import os
import uuid
from pathlib import Path

from . import janitor
from .base import SYSTEM_PATH, need, wait_for, write, write_program
from .sandbox import Namespace, quote, require_namespaces

KERNEL_SYS = Path("/run/.sys")
TBF = "tbf rate {} burst 64kb latency 100ms"


class Machine:
    def __init__(self, sandbox, name, switch=None):
        self.name = name
        self.folder = sandbox.folder / name
        self.home = self.folder / "home"
        self.bin = self.folder / "bin"
        self.home.mkdir(parents=True)
        self.bin.mkdir()
        self.links = {}
        self.sandbox = sandbox
        self._switch = switch
        self._namespace = Namespace(sandbox) if switch else None
        self._private = {Path("/tmp"), Path("/run"), Path("/dev/shm"), Path("/usr/local/bin"), sandbox.folder}
        self.enter = self._namespace.enter if switch else []

    def __repr__(self):
        return f"<{type(self).__name__} {self.name}>"

    @property
    def namespace(self):
        require_namespaces()
        return self._namespace

    def boot(self, etc, docker0=False):
        """Configure the NICs and mount this machine's own /etc, /run, /sys and /usr/local/bin."""
        etc = {
            "hostname": f"{self.name}\n",
            "machine-id": f"{uuid.uuid4().hex}\n",
            "nsswitch.conf": "".join(f"{kind}: files\n" for kind in ("passwd", "group", "shadow", "hosts")),
            "profile": f"export PATH={SYSTEM_PATH}\n",
            "ssh/ssh_config": "",
            **etc,
        }
        for name, text in etc.items():
            write(self.layer("/etc") / name, text, 0o440 if name in ("shadow", "sudoers") else 0o644)
        self.new_boot_id()
        nics = ["link set lo up", *(command for link in self.links.values() for command in link.configure())]
        if docker0:
            nics += ["link add docker0 up type bridge", "address add 172.17.0.1/16 dev docker0"]
        script = f"""
            echo {quote(self.name)} > /proc/sys/kernel/hostname
            ip -batch -
            mount -t tmpfs -o mode=755 tmpfs /run
            mkdir /run/sshd /run/lock /run/.cgroup {KERNEL_SYS}
            mount -t tmpfs tmpfs /dev/shm
            mount --rbind /sys/fs/cgroup /run/.cgroup
            mount -t sysfs sysfs /sys
            mount -t sysfs sysfs {KERNEL_SYS}
            mount --rbind /run/.cgroup /sys/fs/cgroup
            mount --bind {quote(self.bin)} /usr/local/bin
            mount --bind {quote(self.folder / "boot_id")} /proc/sys/kernel/random/boot_id
            {self._overlay(Path("/etc"))}
        """
        self.namespace.sh(script, input="\n".join(nics) + "\n")

    def new_boot_id(self):
        write(self.folder / "boot_id", f"{uuid.uuid4()}\n")

    # Processes

    def all_processes(self):
        if not self._namespace:
            return janitor.members(folder=self.folder)
        return [process for process in janitor.members({self._namespace.id}) if process.pid != self._namespace.pid]

    # Files

    def program(self, name, script):
        """Put a stand-in program first on the PATH. Without a `#!` line it is a shell script."""
        return write_program(self.bin / name, script)

    def layer(self, folder):
        """Where this machine's changes to a private folder are kept."""
        return self.folder / "root" / Path(folder).relative_to("/")

    def make_private(self, *folders):
        """From now on, what this machine writes under `folders` is its own and goes with the cluster."""
        for folder in map(Path, folders):
            if not self._is_private(folder):
                self.namespace.sh(self._overlay(folder))

    def _is_private(self, path):
        return any(path.is_relative_to(folder) for folder in self._private)

    def _overlay(self, folder):
        upper, work = self.layer(folder), self.folder / "work" / str(len(self._private))
        upper.mkdir(parents=True, exist_ok=True)
        work.mkdir(parents=True)
        # An overlay hides the mounts below it, so they are set aside and put back.
        mounts = [Path("/dev/pts"), *sorted(self._private)]
        below = {path: f"/run/.keep/{work.name}{path}" for path in mounts if path.is_relative_to(folder)}
        self._private.add(folder)
        options = f"lowerdir={folder},upperdir={upper},workdir={work},index=off"
        return "\n".join(
            [f"mkdir -p {kept}; mount --rbind {path} {kept}" for path, kept in below.items()]
            + [f"mount -t overlay -o {quote(options)} overlay {quote(folder)}"]
            + [f"mount --rbind {kept} {path}" for path, kept in below.items()]
        )

    def put(self, path, text):
        """Show `text` at an absolute path (in /proc and /sys too) on this machine alone."""
        path = Path(path)
        if path.parts[1] == "proc":
            self.bind(write(self.folder / "binds" / uuid.uuid4().hex, text), path)
        elif path.parts[1] == "sys":
            os.replace(write(self.folder / "next", text), self.own_sysfs(path.parent) / path.name)
        else:
            self._own_parent(path)
            self.namespace.sh(f"mkdir -p {quote(path.parent)}; rm -f {quote(path)}; cat > {quote(path)}", input=text)

    def bind(self, source, path):
        self.namespace.sh(f"mount --bind {quote(source)} {quote(path)}")

    def own_sysfs(self, folder):
        """Make a folder below /sys writable, and return where to write it.

        sysfs takes no overlay, so the folder becomes a plain one with a link to each of the kernel's entries.
        """
        top = Path(*Path(folder).parts[:3])
        here = self.layer(top)
        if not here.exists():
            self._mirror(here, KERNEL_SYS / top.name)
            self.bind(here, top)
        for part in Path(folder).relative_to(top).parts:
            here = here / part
            if here.is_symlink() and (target := here.readlink()).is_relative_to(KERNEL_SYS):
                here.unlink()
                self._mirror(here, target)
            here.mkdir(exist_ok=True)
        return here

    def _mirror(self, folder, kernel_folder):
        folder.mkdir(parents=True)
        for name in os.listdir(self.path(kernel_folder)):
            (folder / name).symlink_to(kernel_folder / name)

    def _own_parent(self, path):
        if self._is_private(path):
            return
        if path.parts[1] == "dev":
            self.make_private("/dev")
            return
        parent = next(folder for folder in path.parents if folder.is_dir()).resolve()
        if parent == Path("/"):
            raise ValueError(f"{path}: choose a path under a folder that exists, such as /opt or /mnt")
        self.make_private(parent)

    def hide(self, *programs):
        """Remove programs from this machine."""
        for program in programs:
            (self.bin / program).unlink(missing_ok=True)
            for folder in {Path(folder).resolve() for folder in ("/usr/bin", "/usr/sbin", "/bin", "/sbin")}:
                if os.path.lexists(folder / program):
                    self.make_private(folder)
                    self.namespace.sh(f"rm -f {quote(folder / program)}")

    def small_disk(self, path, size="1m"):
        """Mount a tmpfs to fill at `path` (relative to the home), and return the way to it from the test."""
        path = self.home / path
        self._own_parent(path)
        self.namespace.sh(f"mkdir -p {quote(path)}; mount -t tmpfs -o size={size},mode=777 tmpfs {quote(path)}")
        return self.path(path)

    def path(self, path):
        """The way from the test to a file as this machine sees it. Write through it only where it is private."""
        return Path(f"/proc/{self.namespace.pid}/root") / (self.home / path).relative_to("/")

    # The network

    def link(self, network):
        require_namespaces()
        return self.links[network]

    def _chosen(self, network):
        require_namespaces()
        return [self.links[network]] if network else list(self.links.values())

    def nic(self, network="fabric"):
        return self.link(network).nic

    def address(self, network="fabric"):
        return self.link(network).address

    def link_down(self, network=None):
        """Pull one cable, or all of them."""
        commands = [f"link set {link.port} down" for link in self._chosen(network)]
        self._switch.ip(commands)

    def link_up(self, network=None):
        commands = [command for link in self._chosen(network) for command in link.plug()]
        self._switch.ip(commands)

    def nft(self, *rules, hook="input"):
        """Add nftables rules, which `heal` removes."""
        need("nft")
        chain = f"chain {hook} {{ type filter hook {hook} priority 0; {'; '.join(rules)}; }}"
        self.namespace.sh("nft -f -", input=f"table inet faults {{ {chain}; }}\n")

    def firewall(self, allow=(22,), network=None, action="drop"):
        """Admit new connections only to the TCP ports in `allow`. `action` may be "reject"."""
        nics = ", ".join(f'"{link.nic}"' for link in self._chosen(network))
        ports = f"tcp dport != {{ {', '.join(map(str, allow))} }}" if allow else ""
        self.nft(
            f"iifname {{ {nics} }} {ports} tcp flags & (syn | ack) == syn {action}",
            f"iifname {{ {nics} }} meta l4proto udp {action}",
        )

    def block(self, *others, network=None):
        """Drop every packet that comes from `others`."""
        links = [link for other in others for link in other._chosen(network)]
        self.nft(*(f"{'ip6' if ':' in link.address else 'ip'} saddr {link.address} drop" for link in links))

    def heal(self):
        """Remove this machine's firewall, blocks and shaping."""
        self.namespace.sh("nft flush ruleset")
        for link in self.links.values():
            self.namespace.sh(f"tc qdisc del dev {link.nic} root || true")
            self._switch.sh(f"tc qdisc del dev {link.port} root || true")

    def shape(self, rate, network="fabric"):
        """Slow one NIC in both directions, to a rate such as "20mbit"."""
        link = self.link(network)
        self.namespace.sh(f"tc qdisc replace dev {link.nic} root {TBF.format(rate)}")
        self._switch.sh(f"tc qdisc replace dev {link.port} root {TBF.format(rate)}")

    def delay(self, ms, network="mgmt"):
        """Add `ms` to each direction of one link, for good: the round trip grows by twice that."""
        link = self.link(network)
        need("wirefilter")
        near, far, bridge = (f"{link.port}{suffix}" for suffix in "abc")
        self._switch.ip(
            [f"link add {bridge} up type bridge", f"link set {link.port} master {bridge}"]
            + [f"tuntap add {tap} mode tap" for tap in (near, far)]
            + [f"link set {near} master {bridge} up", f"link set {far} master {link.bridge} up"]
        )
        hub = quote(self.folder / f"vde-{network}")
        self._switch.sh(f"""
            exec </dev/null >{hub}.log 2>&1
            {quote(need("vde_switch"))} --daemon --hub --tap {near} --sock {hub}
            setsid -f sh -c "sleep infinity | wirefilter -v {hub}:tap://{far} -d {ms}"
        """)
        wait_for(lambda: "LOWER_UP" in self._switch.sh(f"ip link show {far}"), what="wirefilter")
