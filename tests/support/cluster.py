"""Hosts, a controller and the switch between them, with no route to anything else."""

import shutil
from concurrent.futures import ThreadPoolExecutor

from .base import need, write
from .controller import Controller
from .host import Host, HostOptions, accounts, make_key
from .networks import FABRIC, MGMT, OUTSIDE, Link
from .sandbox import Namespace, Sandbox, quote, require_namespaces, why_no_namespaces

LOCALHOST = "127.0.0.1 localhost\n::1 localhost ip6-localhost\n"
WORK_ON_LOOPBACK = {"programs", "sshd"}


class Cluster:
    """`Cluster(3)`, or `Cluster(["a", "b"])`. Other keywords are `HostOptions`; `per_host` changes them by name.

    What a Controller has (`orch`, `inventory`, `spawn`, `run`, `home`, ...) the cluster has too.
    """

    def __init__(
        self, hosts=3, *, networks=None, bastion=False, dns=False, shared_home=False, per_host=None, **options
    ):
        names = [f"gpu{n:0{max(2, len(str(hosts)))}}" for n in range(1, hosts + 1)] if isinstance(hosts, int) else hosts
        per_host = per_host or {}
        asked = {"networks": networks, "bastion": bastion, "dns": dns, "shared_home": shared_home, **options}
        for given in (asked, *per_host.values()):
            for option in sorted(key for key in given.keys() - WORK_ON_LOOPBACK if given[key]):
                require_namespaces(f"a cluster with {option}")
        need("sshd")
        self.networks = list(networks or (MGMT, FABRIC))
        self._ssh_network = next((n for n in self.networks if n.name == "mgmt"), self.networks[0])
        self._seats = 0
        self.controllers = []
        self.sandbox = Sandbox()
        try:
            self._switch = None if why_no_namespaces() else self._make_switch(bastion)
            self.hosts = [self._add_host(name, {**options, **per_host.get(name, {})}) for name in names]
            self.bastion = self._add_bastion({} if bastion is True else bastion) if bastion else None
            if shared_home:
                for host in self.hosts:
                    host.home = self.hosts[0].home
            self._start_hosts(dns)
            self.controller = self.new_controller()
        except BaseException:
            self.close()
            raise

    def __getattr__(self, name):
        if name == "controller":
            raise AttributeError(name)
        return getattr(self.controller, name)

    def __getitem__(self, key):
        return {host.name: host for host in self.hosts}[key] if isinstance(key, str) else self.hosts[key]

    def __iter__(self):
        return iter(self.hosts)

    def __len__(self):
        return len(self.hosts)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.sandbox.close()

    # Building

    def _make_switch(self, bastion):
        if bastion:
            self.networks.append(OUTSIDE)
        switch = Namespace(self.sandbox)
        switch.ip([f"link add br{number} up type bridge mcast_snooping 0" for number in range(len(self.networks))])
        if any(network.layout.startswith("routed") for network in self.networks):
            switch.sh("""
                cd /proc/sys/net; echo 1 > ipv4/ip_forward
                [ ! -d ipv6 ] || { echo 1 > ipv6/conf/all/forwarding; echo 0 > ipv6/conf/default/accept_dad; }
            """)
        return switch

    def _wire(self, machine, networks):
        if self._switch:
            machine.links = {n.name: Link(n, self.networks.index(n), self._seats) for n in networks}
            self._seats += 1
            self._switch.ip([line for link in machine.links.values() for line in link.create(machine.namespace.pid)])
        return machine

    def _add_host(self, name, options):
        networks = [n for n in self.networks if n is not OUTSIDE and (n.hosts is None or name in n.hosts)]
        return self._wire(Host(self.sandbox, name, self._switch, HostOptions(**options)), networks)

    def _add_bastion(self, options):
        bastion = Host(self.sandbox, "bastion", self._switch, HostOptions(**options))
        return self._wire(bastion, [OUTSIDE, self._ssh_network])

    def _directory(self):
        ssh = self._ssh_network.name
        return "".join(f"{h.address(ssh)} {h.name}\n" for h in self.hosts if ssh in h.links)

    def _servers(self):
        return [*self.hosts, *([self.bastion] if self.bastion else [])]

    def _start_hosts(self, dns):
        login_key = make_key(self.sandbox.folder / "id_ed25519")

        def start(host):
            own = "" if dns and host is not self.bastion else f"127.0.1.1 {host.name}\n"
            host.start(login_key, LOCALHOST + own + (self._directory() if dns or host is self.bastion else ""))

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(start, self._servers()))

    def new_controller(self):
        """Another machine that can log in to the hosts, with a home and records of its own."""
        name = f"controller{len(self.controllers) + 1}"
        defaults = {} if self._switch else {"nic": "lo"}
        controller = Controller(self.sandbox, name, self._switch, [host.name for host in self.hosts], defaults)
        self.controllers.append(controller)
        self._write_ssh_files(controller.home / ".ssh")
        if self._switch:
            self._wire(controller, [OUTSIDE if self.bastion else self._ssh_network])
            known = f"{self.bastion.address('outside')} bastion\n" if self.bastion else self._directory()
            hosts_file = f"{LOCALHOST}127.0.1.1 {name}\n{known}"
            controller.boot({**accounts(controller.home, HostOptions()), "hosts": hosts_file})
        else:
            # ssh looks for its files in the account's home, whatever HOME says.
            controller.program("ssh", f'exec {need("ssh")} -F {quote(controller.home / ".ssh/config")} "$@"')
        return controller

    def _write_ssh_files(self, folder):
        folder.mkdir(mode=0o700)
        for name in ("id_ed25519", "id_ed25519.pub"):
            shutil.copy(self.sandbox.folder / name, folder)
        config, known_hosts = [], []
        for host in self._servers():
            settings = {"User": host.options.user, "Port": host.port if host.port != 22 else None}
            if self.bastion and host is not self.bastion:
                settings["ProxyJump"] = "bastion"
            if self._switch:
                aliases = [host.name, *(link.address for link in host.links.values())]
            else:
                aliases = ["127.0.0.1"]
                settings["HostName"] = "127.0.0.1"
                settings |= {"IdentityFile": folder / "id_ed25519", "UserKnownHostsFile": folder / "known_hosts"}
            if lines := [f"  {key} {value}\n" for key, value in settings.items() if value]:
                config += [f"Host {host.name}\n", *lines]
            patterns = (alias if host.port == 22 else f"[{alias}]:{host.port}" for alias in aliases)
            known_hosts.append(f"{','.join(patterns)} {host.public_key}\n")
        write(folder / "config", "".join(config), 0o600)
        write(folder / "known_hosts", "".join(known_hosts), 0o600)

    # Faults between hosts

    def partition(self, one, other, network=None):
        """Drop all packets between two hosts, or two lists of them."""
        one, other = (side if isinstance(side, list | tuple) else [side] for side in (one, other))
        for here, there in ((one, other), (other, one)):
            for host in here:
                host.block(*there, network=network)

    def shape_pair(self, one, other, rate, network="fabric"):
        """Slow the traffic between two hosts, and no other. A host can be in one such pair."""
        for here, there in ((one, other), (other, one)):
            nic, address = here.nic(network), there.address(network)
            here.namespace.sh(f"""
                tc qdisc replace dev {nic} root handle 1: htb
                tc class add dev {nic} parent 1: classid 1:2 htb rate {rate} burst 64kb quantum 1514
                tc filter add dev {nic} parent 1: protocol ip u32 match ip dst {address} flowid 1:2
            """)

    def heal(self):
        """Remove every firewall, partition and shaping."""
        for machine in (*self._servers(), *self.controllers):
            machine.heal()

    def processes(self):
        """What runs on the hosts besides sshd."""
        return [process for host in self.hosts for process in host.processes()]
