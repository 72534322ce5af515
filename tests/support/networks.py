"""Network layouts, and the `ip` commands that wire a machine into one."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass, replace

FABRIC_NAMES = ("ens1f0", "enp2s0", "eth3", "ens4np0", "enp5s0f1", "eno6")


@dataclass(frozen=True)
class Network:
    """One NIC on each host. `nic` and `mtu` are one value, or a list that is dealt out to the hosts in turn."""

    name: str
    nic: str | Sequence[str] | None = None
    subnet: str | None = None
    layout: str = "switched"  # or "dead-end", "routed/31", "routed/32" (/127 and /128 on an IPv6 subnet)
    mtu: int | Sequence[int] = 1500
    switch_mtu: int | None = None  # the switch silently drops longer packets
    hosts: Sequence[str] | None = None

    def but(self, **changes):
        return replace(self, **changes)


MGMT = Network("mgmt", "eth0", "10.10.0.0/16")
FABRIC = Network("fabric", FABRIC_NAMES, "10.20.0.0/16")
RAILS = tuple(Network(f"rail{n}", f"rail{n}", f"192.168.{n}.0/24") for n in range(8))
OUTSIDE = Network("outside", "wan0", "10.99.0.0/16")


def _dealt(value, index):
    return value if isinstance(value, str | int) else value[index % len(value)]


class Link:
    """A veth pair from a machine to the switch. `seat` numbers the machine, from 0, in all of its networks."""

    def __init__(self, network, number, seat):
        self.network = network
        self.seat = seat
        self.bridge = f"br{number}"
        self.port = f"n{number}s{seat}"
        self.nic = _dealt(network.nic or f"{network.name}0", seat)
        self.mtu = _dealt(network.mtu, seat)
        self.mac = f"02:00:00:{number:02x}:{seat >> 8:02x}:{seat & 255:02x}"
        self.subnet = ipaddress.ip_network(network.subnet or f"10.{100 + number}.0.0/16")
        self.routed = {"switched": False, "dead-end": False, "routed/31": True, "routed/32": True}[network.layout]
        self.address = str(self.subnet[2 * seat + 11 if self.routed else seat + 11])
        self._gateway = self.subnet[2 * seat + 10] if self.routed else None
        self._nodad = " nodad" if self.subnet.version == 6 else ""

    def create(self, pid):
        """Commands for the switch."""
        mtu = self.network.switch_mtu
        # Offloaded segments would pass a port whatever its MTU.
        whole = " gso_max_segs 1" if mtu else ""
        peer = f"peer name {self.nic} address {self.mac} mtu {self.mtu}{whole} netns {pid}"
        master = f" master {self.bridge}" if self.network.layout == "switched" else ""
        return [f"link add {self.port} mtu {mtu or self.mtu}{master} type veth {peer}", *self.plug()]

    def plug(self):
        """Commands for the switch."""
        commands = [f"link set {self.port} up"]
        if self.routed:
            bits = self.subnet.max_prefixlen
            commands.append(f"address replace {self._gateway}/{bits} dev {self.port}{self._nodad}")
            commands.append(f"route replace {self.address}/{bits} dev {self.port}")
        return commands

    def configure(self):
        """Commands for the machine."""
        bits = self.subnet.max_prefixlen
        prefix = {"routed/31": bits - 1, "routed/32": bits}.get(self.network.layout, self.subnet.prefixlen)
        commands = [f"address add {self.address}/{prefix} dev {self.nic}{self._nodad}", f"link set {self.nic} up"]
        if self.routed:
            commands.append(f"route add {self._gateway}/{bits} dev {self.nic}")
            commands.append(f"route add {self.subnet} via {self._gateway} dev {self.nic}")
        return commands
