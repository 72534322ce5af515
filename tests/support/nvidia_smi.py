"""A stand-in for nvidia-smi: `-L` and the CSV queries, answered from nvidia-smi.json beside it."""

import argparse
import json
from pathlib import Path

parser = argparse.ArgumentParser(prog="nvidia-smi")
parser.add_argument("-L", "--list-gpus", action="store_true")
parser.add_argument("--query-gpu")
parser.add_argument("--query-compute-apps")
parser.add_argument("--format", default="csv")
asked = parser.parse_args()
cards = json.loads(Path(__file__).with_name("nvidia-smi.json").read_text())


def cell(value):
    if isinstance(value, list):
        return str(value[0]) if "nounits" in asked.format else f"{value[0]} {value[1]}"
    return str(value)


if query := asked.query_gpu or asked.query_compute_apps:
    fields = query.split(",")
    if "noheader" not in asked.format:
        print(", ".join(fields))
    for card in cards if asked.query_gpu else []:
        print(", ".join(cell(card.get(name, "[N/A]")) for name in fields))
else:
    for card in cards:
        print(f"GPU {card['index']}: {card['name']} (UUID: {card['uuid']})")
