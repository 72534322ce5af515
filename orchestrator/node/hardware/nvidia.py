"""Asks nvidia-smi and reads its answer. One field that a driver does not know fails a query, so each asks for few."""

from __future__ import annotations

import re

from ..protocol.facts import Card

IDENTITY = "index,name,uuid,memory.total,pci.bus_id"
CONDITION = (
    "index,name,memory.total,memory.used,temperature.gpu,ecc.errors.uncorrected.volatile.total,"
    "vbios_version,mig.mode.current,pcie.link.width.current,pcie.link.width.max"
)
LOAD = "utilization.gpu,memory.used,memory.total,temperature.gpu,power.draw,pci.bus_id"


def query(fields: str) -> str:
    return f"nvidia-smi --query-gpu={fields} --format=csv,noheader,nounits"


def rows(text: str) -> list[dict[str, str]]:
    """Parses `--query-gpu --format=csv` by its header. Units, and values that the GPU does not have, are left out."""
    table = [[cell.strip() for cell in line.split(",")] for line in text.splitlines() if "," in line]
    names = [name.partition(" [")[0] for header in table[:1] for name in header]
    return [
        {
            name: re.sub(r"(?<=\d) (MiB|W|%|MHz)$", "", row[column])
            for column, name in enumerate(names)
            if not row[column].startswith(("[", "N/A"))
        }
        for row in table[1:]
        if len(row) == len(names)
    ]


def cards(text: str) -> list[Card]:
    return [
        Card(
            row.get("name", ""),
            memory_total=number(row, "memory.total", 1 << 20),
            memory_used=number(row, "memory.used", 1 << 20),
            temperature=number(row, "temperature.gpu"),
            uncorrectable=number(row, "ecc.errors.uncorrected.volatile.total"),
            firmware=row.get("vbios_version", ""),
            mig=row.get("mig.mode.current") == "Enabled",
            lanes=number(row, "pcie.link.width.current"),
            most_lanes=number(row, "pcie.link.width.max"),
            use=number(row, "utilization.gpu"),
            watts=number(row, "power.draw"),
            pci=address(row),
        )
        for row in rows(text)
    ]


def address(row: dict[str, str]) -> str:
    """Returns a GPU's PCI address as the kernel writes it. nvidia-smi has capitals, and a domain of eight digits."""
    return row.get("pci.bus_id", "").lower()[-12:]


def number(row: dict[str, str], name: str, unit: int = 1) -> int | None:
    found = re.match(r"\d{1,15}(\.\d+)?", row.get(name, ""))
    return round(float(found[0])) * unit if found else None
