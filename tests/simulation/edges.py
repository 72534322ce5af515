"""Puts the stand-ins in the place of the operating system, and of the work that has no part in a run's lifecycle."""

from __future__ import annotations

import importlib
import os
import queue
import random
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from orchestrator.node import clock, sysfs
from orchestrator.node import threads as real_threads
from orchestrator.node.supervise import claims
from orchestrator.remote.connector import Connector
from orchestrator.run.controller.machine import ControlAction, ControlEvent, ControllerMachine
from tests.simulation import disk, driver, laptop, node, sockets, ssh, threads
from tests.simulation.world import Running

# The product's modules that run as they are, and that touch the operating system.
_MODULES = [
    *(
        f"node.supervise.{name}"
        for name in (
            "local_sockets",
            "store",
            "requests.attempt_client",
            "requests.output",
            "requests.runs",
            "requests.supervisor_client",
        )
    ),
    *(
        f"run.{name}"
        for name in (
            "records.adoption",
            "contact.visit",
            "controller.driver",
            "controller.mirror",
            "commands.restart",
            "commands.up",
            "records.status",
            "commands.down",
            "commands.requests",
        )
    ),
    "node.enrol",
    "remote.fleet",
]


class _NoLog:
    def __init__(self, folder: str) -> None:
        pass

    def __len__(self) -> int:
        return 0

    def tail(self, size: int) -> bytes:
        return b""


class _NoWarnings:
    def __init__(self, *arguments: object) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return _nothing


class _ObservedControl(ControllerMachine):
    def step(self, event: ControlEvent, now: float) -> list[ControlAction]:
        before = self.phase
        actions = super().step(event, now)
        if self.phase is not before:
            Running.process.cluster.promises.on_controller_phase(Running.process, self, before)
        return actions


def _nothing(*arguments: object, **named: object) -> None:
    pass


# Wherever one of `_MODULES` has imported the first, it gets the second.
_STAND_INS = [
    (time, threads.time),
    (clock, threads.clock),
    (threading, threads.threading),
    (queue, threads.queues),
    (real_threads.in_background, threads.in_background),
    (real_threads.within, threads.within),
    (random, SimpleNamespace(random=lambda: Running.process.world.random.random())),
    (os, disk.os),
    (shutil, disk.shutil),
    (claims, node.claims),
    (sysfs, node.sysfs),
    (Connector, ssh.Connector),
]

_REPLACEMENTS = {
    "run.submit.resuming.check_rollback": lambda job: None,  # a simulated job has no files to go back to
    # On a node.
    "node.enrol.start_supervisor": driver.start_supervisor,
    "node.supervise.local_sockets.listen": sockets.Listener,
    "node.supervise.local_sockets.connect": sockets.connect,
    "node.supervise.store.abstract_sockets": sockets.abstract_sockets,
    "node.supervise.logfile.LogFile": _NoLog,
    "node.runtime.processes.time": threads.time,
    **{f"node.runtime.processes.{name}": stand_in for name, stand_in in node.PROCESS_TABLE.items()},
    # A laptop's connections and records.
    "run.contact.visit._new_connector": ssh.Connector,
    "files.home": lambda: laptop.RecordPath(""),
    "files.make_private_dir": _nothing,
    "run.records.runs.time": threads.time,
    "run.records.runs.store_of": lambda path: Running.process.machine,
    "run.records.runs.locked": nullcontext,
    "run.records.runs.LogFile": _NoLog,
    "run.records.runs.Run.forget": laptop.forget_records,
    "run.records.runs.Run.take_control": laptop.take_control,
    "run.records.runs.Run.controller": laptop.living_controller,
    # Planning, syncing and explaining.
    "run.submit.launch.launch": laptop.launch_without_plan,
    "run.commands.background.hand_over": laptop.hand_over,
    "run.commands.up.check": _nothing,
    "run.commands.requests._require_checkpoints": _nothing,
    "run.commands.up._withdraw": lambda run, caller: run.remove(),
    "run.commands.restart.load": lambda source: Running.process.cluster.inventory,
    "run.observe.explain.last_verdicts": lambda attempt, since: (None, None),
    "run.records.hardware_faults.forget": _nothing,
    "remote.images.get_ready": _nothing,
    "run.controller.driver.LiveWarnings": _NoWarnings,
    "run.controller.driver.ControllerMachine": _ObservedControl,
    "run.controller.driver._TICK": 2.0,  # it only wakes to save the records
}


@contextmanager
def simulated() -> Iterator[None]:
    """Within this, the product runs in the simulated world."""
    with ExitStack() as patches:
        for target, stand_in in _REPLACEMENTS.items():
            patches.enter_context(patch(f"orchestrator.{target}", stand_in))
        patches.enter_context(patch("orchestrator.node.supervise.store.open", disk.open_file, create=True))
        for module_name in _MODULES:
            module = importlib.import_module(f"orchestrator.{module_name}")
            for name, value in list(vars(module).items()):
                for real, stand_in in _STAND_INS:
                    if value is real:
                        patches.enter_context(patch.object(module, name, stand_in))
        yield
