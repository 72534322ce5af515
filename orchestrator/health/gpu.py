"""Checks of the GPUs and their driver. `checks.py` describes each. A node without GPUs gets no answer.

The kernel's own figures come first, and the vendor's tools fill their gaps (`smi.py`).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from orchestrator.health import drift, smi
from orchestrator.health.model import FAIL, OK, SKIPPED, WARN, Answer, Answers, NodeAnswers
from orchestrator.health.observations import Observations
from orchestrator.node.protocol.facts import Card
from orchestrator.plan import gpus

_SLOWS_AT = {"amd": 100, "nvidia": 90}  # degrees Celsius, where the card does not say; orch's own choice
_MARGIN = 5  # degrees below that at which a card counts as hot
_FABRIC_STATES = ("Not Started", "In Progress", "Completed")
_GROUPS = ("video", "render")
_DMESG = "See `sudo dmesg` for the cause; a reboot often brings it back. Until then leave the node out with --limit."


def driver(node: Observations) -> Answers:
    host = node.facts.host
    if node.vendor == "amd" and not host.amdgpu_loaded and not node.gpus:
        yield Answer(FAIL, "the amdgpu driver is not loaded", "Try `sudo modprobe amdgpu`, or `orch play rocm`.")
    elif node.vendor == "nvidia" and not host.nvidia_version and not node.gpus:
        yield Answer(FAIL, "the NVIDIA driver is not loaded", "Try `sudo modprobe nvidia`, or install the driver.")
    elif node.vendor:
        yield Answer(OK, drift.driver(node.facts) or "the tools see the GPUs")
    elif "rocm-smi" in node.condition.tools and not host.amdgpu_loaded:
        message = "ROCm is installed, but the amdgpu driver is not loaded"
        yield Answer(WARN, message, "If the node has AMD GPUs, try `sudo modprobe amdgpu`, or `orch play rocm`.")


def tools(node: Observations) -> Answers:
    answers = node.condition.tools
    for name, answer in answers.items():
        tool = name.split()[0]
        if answer.code is None:
            yield Answer(WARN, f"{tool} hangs, which often means that a GPU or its driver is stuck", _DMESG)
        elif answer.code and node.gpus and (tool == "nvidia-smi") == (node.vendor == "nvidia"):
            words = smi.complaint(answer.text) or f"exit code {answer.code}"
            yield Answer(WARN, f"{tool} fails: {words}", "After a driver upgrade, reboot. `sudo dmesg` says more.")
    if node.gpus and not answers:
        yield Answer(SKIPPED, f"no {'nvidia-smi' if node.vendor == 'nvidia' else 'rocm-smi or amd-smi'} is installed")
    elif node.gpus and not any(answer.code != 0 for answer in answers.values()):
        yield Answer(OK, f"{next(iter(answers)).split()[0]} answers")


def access(node: Observations) -> Answers:
    """Checks that the job can open the device files of the GPUs."""
    if not node.gpus:
        return
    devices = node.facts.job.devices
    if devices is None or node.container.trouble or not node.facts.gpus:
        yield Answer(SKIPPED, "the job's device files could not be read")
        return
    closed = [gpu for gpu in node.gpus if not gpus.opens(gpu, node.facts)]
    if not closed:
        yield Answer(OK, "the job can open every GPU")
        return

    host = node.facts.host
    is_amd = node.vendor == "amd"
    files = ", ".join(gpu.device for gpu in closed[:2])
    if is_amd and not devices.get("/dev/kfd"):
        files = "/dev/kfd"
    message = f"the job cannot open {files}, for {node.name_gpus(gpu.index for gpu in closed)}"
    fix = "Check the device files' permissions, and that any container is given them."
    missing_groups = [group for group in _GROUPS if group not in host.groups]
    if is_amd and host.uid != 0 and missing_groups:
        message += f"; {host.user} is not in the group {' or '.join(missing_groups)}"
        fix = "Add the user to video and render, as `orch play gpu-access` does, then log in again."
    yield Answer(FAIL if len(closed) == len(node.gpus) else WARN, message, fix)


def number(nodes: Sequence[Observations]) -> NodeAnswers:
    """Compares the nodes' GPUs by number and model. On a tie, the node with more GPUs is the norm."""
    if not any(node.vendor for node in nodes):
        yield from ((node.name, Answer(SKIPPED, "no GPU was found")) for node in nodes)
        return
    fix = "If a GPU has gone, `sudo dmesg` says why, and a reboot often brings it back."
    lost = {node.name: _without_driver(node) for node in nodes}
    richest_first = sorted(nodes, key=lambda node: -len(node.gpus))
    kinds = {node.name: gpus.describe(node.gpus) or "no GPU" for node in richest_first}
    for name, answer in drift.compare(kinds, fix):
        if lost[name]:
            answer = Answer(FAIL, f"{kinds[name]}; the driver did not take {', '.join(lost[name])}", _DMESG)
        yield name, answer


def _without_driver(node: Observations) -> list[str]:
    """Returns the PCI addresses of the cards that the driver did not take, though it took others."""
    on_bus = node.condition.on_bus if node.gpus else {}
    return [slot for slot, (vendor, driver) in on_bus.items() if vendor == node.vendor and not driver]


def partition(nodes: Sequence[Observations]) -> NodeAnswers:
    modes = {node.name: _modes(node) for node in nodes if node.gpus}
    fix = "Training wants whole GPUs: `sudo amd-smi set --gpu all --compute-partition SPX`."
    whole = {}
    for name, mode in modes.items():
        if "MIG" in mode:
            yield name, Answer(WARN, "MIG is on, and NCCL cannot span its instances", "`sudo nvidia-smi -mig 0`.")
        elif split := [word for word in mode if word.endswith("PX") and word != "SPX"]:
            yield name, Answer(WARN, f"{' and '.join(split)} mode shows each card as several small GPUs", fix)
        else:
            whole[name] = " ".join(mode) or "not partitioned"
    yield from drift.compare(whole, "Set one mode everywhere: `sudo amd-smi set --memory-partition NPS1`.")


def _modes(node: Observations) -> list[str]:
    memory = {"MIG" if card.mig else card.memory_partition for card in node.cards}
    return [*sorted({gpu.partition for gpu in node.gpus} - {""}), *sorted(memory - {""})]


def _judge(node: Observations, reading: str, is_bad: Callable[[Card], bool], bad: Answer, good: str) -> Answers:
    """Judges the cards that have a reading, which is a field of `Card`. `bad.message` has a {} for the faulty GPUs."""
    with_reading = {index: card for index, card in enumerate(node.cards) if getattr(card, reading) is not None}
    faulty = [index for index, card in with_reading.items() if is_bad(card)]
    if faulty and all(map(node.is_left_out, faulty)):
        message = bad.message.format(node.name_cards(faulty))
        yield Answer(WARN, f"{message}; the job does not use it", bad.fix)
    elif faulty:
        yield bad._replace(message=bad.message.format(node.name_cards(faulty)))
    elif with_reading and len(with_reading) == len(node.cards):
        yield Answer(OK, good)
    elif node.gpus:
        yield Answer(SKIPPED, "neither the kernel nor a tool gave a reading")


def ecc(node: Observations) -> Answers:
    fix = "Results may be wrong. Reboot, and if they return have the GPU replaced; until then leave it out with `gpus`."
    bad = Answer(FAIL, "uncorrectable ECC errors on {}", fix)
    return _judge(node, "uncorrectable", lambda card: bool(card.uncorrectable), bad, "no uncorrectable errors")


def temperature(node: Observations) -> Answers:
    def is_hot(card: Card) -> bool:
        return (card.temperature or 0) >= (card.slows_at or _SLOWS_AT[node.vendor]) - _MARGIN

    hottest = max((card.temperature or 0 for card in node.cards), default=0)
    bad = Answer(WARN, f"{{}} at up to {hottest} C, hot enough to slow down", "Check fans, airflow and coolant.")
    return _judge(node, "temperature", is_hot, bad, "none is near its limit")


def pcie(node: Observations) -> Answers:
    has_gpu_links = any(gpu.link for gpu in node.gpus)
    widest = max((card.lanes or 0 for card in node.cards), default=0)

    def is_narrow(card: Card) -> bool:
        if not card.lanes or not card.most_lanes or card.lanes >= card.most_lanes:
            return False
        # Consumer boards give each of two slots half its lanes. Their cards have no XGMI or NVLink.
        is_by_design = not has_gpu_links and card.lanes == widest and card.lanes >= card.most_lanes // 2
        return not is_by_design

    bad = Answer(WARN, "the PCIe link of {} has lost lanes", "Reboot; if it stays so, have the card reseated.")
    return _judge(node, "lanes", is_narrow, bad, "no link has lost lanes")


def fabric_manager(node: Observations) -> Answers:
    """Checks that the GPUs have joined their NVSwitch fabric.

    A GPU's own state counts first: the manager may run outside this container or VM, or on the rack's switches.
    """
    switches = node.condition.nvswitches
    states = {index: report for index, report in enumerate(switches.fabric) if report[0] in _FABRIC_STATES}
    waiting = {index: report for index, report in states.items() if report != ("Completed", "Success")}
    fix = "Run `sudo systemctl enable --now nvidia-fabricmanager`. Its version must be the driver's."
    if waiting:
        state, status = next(iter(waiting.values()))
        reason = status if state == "Completed" else state
        message = f"{node.name_gpus(waiting)} did not join the NVSwitch fabric ({reason})"
        yield Answer(FAIL, f"{message}: CUDA fails with error 802 until Fabric Manager has set it up", fix)
    elif states:
        yield Answer(OK, "every GPU has joined the NVSwitch fabric")
    elif switches.manager_runs:
        yield Answer(OK, "it runs")
    elif switches.number and node.torch.get("gpus"):
        yield Answer(OK, "it cannot be seen from here, but CUDA starts")
    elif switches.number:
        yield Answer(WARN, "the node has NVSwitches, and no Fabric Manager in sight: CUDA fails without one", fix)


def memory(node: Observations) -> Answers:
    runs = node.condition.runs
    if runs:
        fix = f"Wait for it, or stop it with `orch down {runs[0]}`."
        yield Answer(WARN, f"the GPUs are held by the live run {', '.join(runs)}", fix)
    elif node.held:
        who = ", ".join(node.condition.holders[:3]) or "other processes"
        lister = "nvidia-smi" if node.vendor == "nvidia" else "rocm-smi --showpids"
        fix = f"`{lister}` lists the processes. Stop them, or wait for them."
        yield Answer(WARN, f"the memory of {node.name_cards(node.held)} is held by {who}", fix)
    else:
        yield from _judge(node, "memory_used", lambda _: False, Answer(OK, ""), "no process holds any")
