"""Tells an inventory's format from its content, and reads it."""

from __future__ import annotations

from orchestrator.inventory import native, yamlfile
from orchestrator.inventory.draft import Draft
from orchestrator.inventory.yamlfile import Item


def read_file(path: str) -> Draft:
    return native.read(yamlfile.read(path))


def read_typed(text: str) -> Draft:
    return native.read(Item([Item(text, "the host list")], "the host list"))
