"""The condition of GPUs and of the PCIe tree above them, as the kernel shows it."""

from __future__ import annotations

import os
import struct
from dataclasses import replace

from .. import sysfs
from ..protocol.facts import Card

_AMD_GRAPHICS = "0x1002"
# Vendor -> the classes of its compute cards. Plain VGA is left out: it may only drive a screen.
_COMPUTE_CARDS = {_AMD_GRAPHICS: ("amd", ("0x1200", "0x0380")), "0x10de": ("nvidia", ("0x0302",))}
# From the PCIe specification.
_EXTENDED_CAPABILITIES = 0x100  # where their list starts in a device's configuration space
_MAX_CAPABILITIES = 480  # as many as fit; a broken list may loop
_ACS = 0x000D  # the capability's id
_SOURCE_VALIDATION = 1  # a bit of its control register


def amd_folders(root: str = "") -> list[str]:
    """Returns the sysfs folder of each AMD card, in the bus's order.

    Connectors, a BMC's display and a partitioned GPU's extra cards have no memory, and are left out.
    """
    drm = f"{root}/sys/class/drm"
    devices = {os.path.realpath(f"{drm}/{name}/device") for name in sysfs.names(drm) if name.startswith("card")}
    return sorted((path for path in devices if os.path.exists(f"{path}/mem_info_vram_total")), key=os.path.basename)


def amd_load(device: str) -> Card:
    """Reads how busy and how hot a card is. This is cheap enough to do every few seconds."""
    hwmon = f"{device}/hwmon/" + "".join(sysfs.names(f"{device}/hwmon")[:1])
    sensor = _first_readable(f"{hwmon}/temp2_input", f"{hwmon}/temp1_input")  # junction, else edge, which MI300 lacks
    return Card(
        memory_total=sysfs.natural(f"{device}/mem_info_vram_total"),
        memory_used=sysfs.natural(f"{device}/mem_info_vram_used"),
        temperature=sysfs.natural(sensor, 1000),
        slows_at=sysfs.natural(sensor.rpartition("_")[0] + "_crit", 1000),
        use=sysfs.natural(f"{device}/gpu_busy_percent"),
        watts=sysfs.natural(_first_readable(f"{hwmon}/power1_average", f"{hwmon}/power1_input"), 10**6),
    )


def _first_readable(path: str, other: str) -> str:
    return other if sysfs.natural(path) is None else path


def amd_condition(device: str) -> Card:
    """Reads a card's load, and what only doctor needs: its errors, firmware, memory mode and PCIe lanes."""
    files = sysfs.names(f"{device}/ras")
    # A driver with ACA, as on the MI300, has `aca_umc` in place of `umc_err_count`.
    blocks = [name for name in files if name.endswith("_err_count") or name.startswith("aca_")]
    errors = [sysfs.pairs(f"{device}/ras/{name}", ":").get("ue", "") for name in blocks]
    counted = [int(number) for number in errors if number.isdecimal()]
    lanes, most_lanes = _lanes_at_slot(device)
    return replace(
        amd_load(device),
        uncorrectable=sum(counted) if counted else None,
        firmware=sysfs.text(f"{device}/vbios_version"),
        memory_partition=sysfs.text(f"{device}/current_memory_partition"),
        lanes=lanes,
        most_lanes=most_lanes,
        pci=os.path.basename(device),
    )


def _lanes_at_slot(device: str) -> tuple[int | None, int | None]:
    """Returns how many lanes the card's link to its slot has, and how many both ends allow.

    Most cards hold bridges of their own, and the GPU's link to those is always whole. A processor's ports have another
    vendor number.
    """
    slot = os.path.dirname(device)
    while sysfs.text(f"{slot}/vendor") == _AMD_GRAPHICS:
        device = slot
        slot = os.path.dirname(slot)
    limits = (sysfs.natural(f"{end}/max_link_width") for end in (device, slot))
    return sysfs.natural(f"{device}/current_link_width"), min(filter(None, limits), default=None)


def on_bus(root: str = "") -> dict[str, tuple[str, str]]:
    """Returns the vendor and the driver of each compute card, by PCI address. The driver is empty if there is none."""
    base = f"{root}/sys/bus/pci/devices"
    found = {}
    for slot in sysfs.names(base):
        vendor, classes = _COMPUTE_CARDS.get(sysfs.text(f"{base}/{slot}/vendor"), ("", ()))
        if vendor and sysfs.text(f"{base}/{slot}/class").startswith(classes):
            found[slot] = vendor, sysfs.link_name(f"{base}/{slot}/driver")
    return found


def acs(root: str = "") -> dict[str, bool | None]:
    """Returns whether ACS is on in each bridge above a GPU: None where it cannot be read, which takes root."""
    found = {}
    for slot in {*on_bus(root), *map(os.path.basename, amd_folders(root))}:
        folder = os.path.dirname(os.path.realpath(f"{root}/sys/bus/pci/devices/{slot}"))
        while os.path.basename(folder).count(":") == 2:
            found[os.path.basename(folder)] = _acs_is_on(f"{folder}/config")
            folder = os.path.dirname(folder)
    return found


def _acs_is_on(path: str) -> bool | None:
    """Walks the list of extended capabilities in a bridge's configuration space, to find that of ACS."""
    try:
        with open(path, "rb") as file:
            config = file.read(4096)
    except OSError:
        return None
    if len(config) < _EXTENDED_CAPABILITIES:
        return None
    place = _EXTENDED_CAPABILITIES
    for _ in range(_MAX_CAPABILITIES):
        if not _EXTENDED_CAPABILITIES <= place <= len(config) - 8:
            break
        header, _, control = struct.unpack_from("<IHH", config, place)
        if header & 0xFFFF == _ACS:
            return bool(control & _SOURCE_VALIDATION)
        place = header >> 20
    return False
