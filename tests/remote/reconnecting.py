"""Run on a test controller. Each line of its input is Python to evaluate, and each value is printed as JSON."""

import gc
import json
import os
import sys
import threading

from orchestrator.errors import Unreachable
from orchestrator.inventory.model import Node
from orchestrator.remote.commands import Running
from orchestrator.remote.connector import Connector

connector = Connector()
sessions = {}


def connect(name, timeout=None, connection="ssh"):
    if name in sessions:
        sessions.pop(name).close()
    try:
        sessions[name] = connector.open(Node(name, name, connection=connection), timeout)
    except Unreachable as error:
        return error.message
    return Running(sessions[name], "hostname").wait().stdout.strip()


def flood(name):
    """Leaves a thread blocked in a write to a host that is gone."""
    threading.Thread(target=sessions[name].post, args=({}, bytes(32 << 20))).start()


def held():
    gc.collect()
    return threading.active_count(), len(os.listdir("/proc/self/fd"))


for line in sys.stdin:
    print(json.dumps(eval(line)), flush=True)
