"""Small reads from /sys and /proc, where any file may be absent or refuse to be read."""

from __future__ import annotations

import os


def text(path: str) -> str:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (OSError, ValueError):
        return ""
    try:
        return os.read(descriptor, 1 << 16).decode("utf-8", "replace").strip()
    except OSError:
        return ""
    finally:
        os.close(descriptor)


def natural(path: str, unit: int = 1) -> int | None:
    """The kernel writes -1 for "unknown"."""
    content = text(path)
    return int(content) // unit if content.isdecimal() else None


def names(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def numbered(folder: str) -> list[int]:
    return sorted(int(name) for name in names(folder) if name.isdecimal())


def pairs(path: str, separator: str) -> dict[str, str]:
    parts = (line.partition(separator) for line in text(path).splitlines())
    return {key.strip(): value.strip() for key, found, value in parts if found}


def link_name(path: str) -> str:
    try:
        return os.path.basename(os.readlink(path))
    except OSError:
        return ""


def pci_path(device: str) -> tuple[str, ...]:
    """The root complex, each bridge, and the device itself."""
    if not os.path.exists(device):
        return ()
    steps = os.path.realpath(device).split("/")
    return tuple(step for step in steps if step.count(":") == 2 or (step.startswith("pci") and ":" in step))


def boot_id() -> str:
    return text("/proc/sys/kernel/random/boot_id")
