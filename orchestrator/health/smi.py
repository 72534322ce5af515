"""Reads the GPU vendors' tools. Text that is not what it should be gives no cards."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from orchestrator.node.hardware import nvidia
from orchestrator.node.protocol.facts import Card
from orchestrator.text import printable

_MIB = 1 << 20


def cards(kernel: Sequence[Card], outputs: Mapping[str, str]) -> list[Card]:
    """Merges the kernel's readings with each tool's output. The kernel counts first, and the tools fill its gaps."""
    if found := nvidia_smi(f"{nvidia.CONDITION}\n{outputs.get('nvidia-smi', '')}"):
        return found
    static, metric = (amd_smi(outputs.get(f"amd-smi {part}", "")) for part in ("static", "metric"))
    if kernel:
        # amd-smi counts errors in the kernel's own files, and prints 0 where there are none to read.
        metric = [replace(card, uncorrectable=card.uncorrectable or None) for card in metric]
    return _merged(
        kernel,
        _merged(static, metric),  # only the first has the cards' addresses
        rocm_smi(outputs.get("rocm-smi", "")),
        rocminfo(outputs.get("rocminfo", "")),
    )


def _merged(*sources: Sequence[Card]) -> list[Card]:
    """Fills the gaps of the first source from the later ones.

    A source that counts its cards differently, as tools do for partitions, is passed over.
    """
    merged: list[Card] = []
    for source in sources:
        if not merged:
            merged = list(source)
        elif len(source) == len(merged):
            merged = [
                replace(other, **{key: value for key, value in vars(card).items() if value not in (None, "")})
                for card, other in zip(merged, _in_order_of(merged, source), strict=True)
            ]
    return merged


def _in_order_of(model: Sequence[Card], source: Sequence[Card]) -> Sequence[Card]:
    """Returns a source's cards in the order of the model's, if both have the same addresses. Else as they are."""
    by_address = {card.pci: card for card in source}
    if len(by_address) == len(model) and by_address.keys() == {card.pci for card in model}:
        return [by_address[card.pci] for card in model]
    return source


def complaint(text: str) -> str:
    """Returns the line in which a tool that has failed says why. rocminfo prints a banner first, and its cause last."""
    lines = [line.strip() for line in printable(text).splitlines() if line.strip()]
    lines = [line for line in lines if not re.match(r"ROCk module (version \S+ )?is loaded", line)]
    causes = [line for line in lines if "HSA_STATUS_" in line]
    return (causes or lines or [""])[0][:200]


def rocm_smi(text: str) -> list[Card]:
    """Parses `rocm-smi --json`, whose keys changed case in ROCm 6.1."""
    document = _json(text)
    named = document.items() if isinstance(document, dict) else ()
    rows = [row for name, row in named if name.startswith("card") and isinstance(row, dict)]
    return [_rocm_smi_card({key.lower(): value for key, value in row.items()}) for row in rows]


def _rocm_smi_card(row: Mapping[str, Any]) -> Card:
    junction, edge = (_number(row.get(f"temperature (sensor {sensor}) (c)")) for sensor in ("junction", "edge"))
    return Card(
        _word(row.get("card series")),
        _word(row.get("gfx version")),
        memory_total=_number(row.get("vram total memory (b)")),
        memory_used=_number(row.get("vram total used memory (b)")),
        temperature=edge if junction is None else junction,
        firmware=_word(row.get("vbios version")),
        pci=_word(row.get("pci bus")).lower(),
    )


def amd_smi(text: str) -> list[Card]:
    """Parses `amd-smi static --json` or `metric --json`: a list, which newer versions wrap in `gpu_data`."""
    document = _json(text)
    rows = document.get("gpu_data") if isinstance(document, dict) else document
    return [_amd_smi_card(row) for row in rows if isinstance(row, dict)] if isinstance(rows, list) else []


def _amd_smi_card(row: Mapping[str, Any]) -> Card:
    def at(*paths: str) -> Any:
        for section, key in (path.split(".") for path in paths):
            value = row[section].get(key) if isinstance(row.get(section), dict) else None
            if value not in (None, "N/A"):
                return value
        return None

    return Card(
        _word(at("asic.market_name")),
        _word(at("asic.target_graphics_version")),
        memory_total=_number(at("vram.size", "mem_usage.total_vram"), _MIB),
        memory_used=_number(at("mem_usage.used_vram"), _MIB),
        temperature=_number(at("temperature.hotspot", "temperature.edge")),
        slows_at=_number(at("limit.slowdown_hotspot_temperature")),
        uncorrectable=_number(at("ecc.total_uncorrectable_count", "ecc.total_uncorrectable")),
        firmware=_word(at("vbios.part_number", "ifwi.part_number")),
        pci=_word(at("bus.bdf")).lower(),
    )


def rocminfo(text: str) -> list[Card]:
    """Parses the agents of `rocminfo` that are GPUs; processors and NPUs are agents too."""
    found = []
    for agent in re.split(r"(?m)^Agent \d+\s*$", printable(text.replace("\r", "")))[1:]:
        lines = dict(reversed(re.findall(r"(?m)^ *([A-Z][A-Za-z ]*): +(.*?) *$", agent)))  # the first of each
        if lines.get("Device Type") == "GPU":
            found.append(Card(lines.get("Marketing Name", ""), lines.get("Name", "")))
    return found


def nvidia_smi(text: str) -> list[Card]:
    """Parses `nvidia-smi --query-gpu --format=csv`, with its header."""
    return nvidia.cards(printable(text.replace("\r", "")))


def _json(text: str) -> Any:
    """Returns the first JSON document in a tool's output, or None. Warnings may come before it, and after."""
    start = re.search(r"(?m)^\s*(?=\{|\[\s*\{)", text)
    try:
        return json.JSONDecoder().raw_decode(text, start.end())[0] if start else None
    except (ValueError, RecursionError):
        return None


def _number(value: Any, unit: int = 1) -> int | None:
    """Returns the whole number in `45.0`, `"45 C"` or `{"value": 45, "unit": "C"}`, times the unit."""
    found = re.match(r"\d{1,18}", str(value.get("value") if isinstance(value, dict) else value))
    return int(found[0]) * unit if found else None


def _word(value: Any) -> str:
    return value.strip() if isinstance(value, str) and value != "N/A" else ""
