"""The table of checks, from which the manual's reference is generated.

The checks' names are in `orch doctor --json`, so they never change.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from orchestrator.health import basics, drift, gpu, gpudirect, host, odd_gpu, rdma, software, support
from orchestrator.health.model import Finding, NodeAnswers, folded
from orchestrator.health.observations import ClusterCheck, Observations, each, within_roles
from orchestrator.health.software import alike

_ONE_VERSION = "Install one version everywhere"


@dataclass(frozen=True)
class Check:
    """A row of the table: what a check is for, and the function that makes it."""

    description: str  # for the manual: what it looks at, and when it warns or fails
    run: ClusterCheck | None = None  # None if it needs more than the nodes' observations; `examine` then answers it
    playbook: str = ""  # the shipped playbook that makes the repair, if there is one


# Every check, by area and then by name, in the order in which doctor prints them.
AREAS: dict[str, dict[str, Check]] = {
    "GPU": {
        "gpu-driver": Check(
            "Fails if the node has a GPU whose driver is not loaded.", run=each(gpu.driver), playbook="rocm"
        ),
        "gpu-tools": Check("Warns if amd-smi, rocm-smi, rocminfo or nvidia-smi hangs or fails.", run=each(gpu.tools)),
        "gpu-access": Check(
            "Fails if the job can open no GPU's device file, and warns if it can open only some.",
            run=each(gpu.access),
            playbook="gpu-access",
        ),
        "rocm-support": Check(
            "Warns if this ROCm release does not support the GPU, the system or the kernel.",
            run=each(support.rocm_support),
            playbook="rocm",
        ),
        "gpu-count": Check(
            "Warns if a node's GPUs differ from the others', and fails if the driver missed a card.",
            run=within_roles(gpu.number),
        ),
        "gpu-partition": Check(
            "Warns if the GPUs are partitioned (MIG, or not SPX), or memory modes differ between nodes.",
            run=gpu.partition,
        ),
        "gpu-ecc": Check(
            "Fails if a GPU of the job has uncorrectable memory errors, and warns if another has.", run=each(gpu.ecc)
        ),
        "gpu-temperature": Check("Warns if a GPU is within 5 C of slowing down.", run=each(gpu.temperature)),
        "gpu-pcie": Check("Warns if a card's PCIe link has lost lanes.", run=each(gpu.pcie)),
        "gpu-memory": Check(
            "Warns if a live run holds the GPUs, or other processes hold over 1 GiB of one.", run=each(gpu.memory)
        ),
        "fabric-manager": Check(
            "Fails if a GPU has not joined its NVSwitch fabric, and warns if Fabric Manager seems absent.",
            run=each(gpu.fabric_manager),
        ),
    },
    "Host": {
        "connection": Check("Fails if the node cannot be reached or read."),
        "memlock": Check(
            "Warns if a job on an RDMA node may lock less than 1 GiB of memory.",
            run=each(host.memlock),
            playbook="gpu-access",
        ),
        "shm": Check("Warns if `/dev/shm` is under 1 GiB, or nearly full.", run=each(host.shm)),
        "numa-balancing": Check(
            "Warns if NUMA balancing is on, on a node with AMD GPUs.",
            run=each(host.numa_balancing),
            playbook="host-tuning",
        ),
        "iommu": Check(
            "Warns if a bare-metal node with AMD GPUs has neither `iommu=pt` nor the IOMMU off.",
            run=each(lambda node: basics.iommu(node.facts)),
            playbook="host-tuning",
        ),
        "acs": Check(
            "Warns if a PCIe bridge above a GPU has ACS on, on bare metal. It needs root.", run=each(host.acs)
        ),
        "disk": Check("Warns if the workdir has under 10 GiB free, or `state_dir` under 100 MiB.", run=each(host.disk)),
        "workdir": Check(
            "Warns if the workdir is in memory, on a cloud's scratch disk, or on a container's own disk.",
            run=each(host.workdir),
        ),
        "clock": Check("Warns if the clock is over 2 s from the other nodes' or the controller's.", run=host.clock),
        "logind": Check(
            "Warns if logging out would kill the job or delete its shared memory.",
            run=each(lambda node: basics.logind(node.facts)),
            playbook="gpu-access",
        ),
        "compiler": Check(
            "Warns if the job finds no C compiler on a GPU node, or one older than GCC 9.", run=each(host.compiler)
        ),
    },
    "Network": {
        "pairs": Check("Warns if two nodes cannot connect on a shared network, and fails if no network connects all."),
        "mtu": Check("Warns if MTUs differ on a shared network."),
        "rdma-state": Check(
            "Warns if a node has a port down and fewer active ports than another, or no subnet manager.", run=rdma.state
        ),
        "rdma-rate": Check("Warns if a port is slower than the same port on other nodes.", run=rdma.rate),
        "rdma-gids": Check("Warns if an active RoCE port has no RoCE v2 GID with an IP address.", run=each(rdma.gid)),
        "rdma-errors": Check(
            "Warns if a port has counted many link losses, errors or time-outs since boot.", run=each(rdma.errors)
        ),
        "rdma-rails": Check("Warns if a node has other ports than the rest, or one on another subnet.", run=rdma.rails),
        "rdma-verbs": Check(
            "Warns if the job's verbs library cannot open an active RDMA adapter.", run=each(rdma.verbs)
        ),
        "rdma-traffic": Check(
            "Fails if RDMA packets do not pass both ways between every pair of nodes, on every rail."
        ),
        "rdma-traffic-class": Check(
            "Warns if RoCE ports send in different traffic classes, or the adapters override `NCCL_IB_TC`.",
            run=rdma.traffic_class,
        ),
        "gpudirect": Check(
            "Warns if neither peer memory nor DMA-BUF is available, so that RDMA copies through the host's memory.",
            run=each(gpudirect.check),
        ),
    },
    "Job": {
        "plan": Check(
            "Fails if `orch plan` would refuse; warns of its other warnings, and of secrets that are not set."
        ),
        "environment": Check(
            "Fails if the container, workdir or `setup` fails; warns if only interactive shells have a library path.",
            run=each(software.environment),
        ),
        "torch": Check(
            "Fails if torch does not import, is built for other GPUs, or is missing where needed.",
            run=each(software.torch),
            playbook="pytorch",
        ),
        "torch-gpus": Check(
            "Fails if torch sees too few GPUs, and warns if it has no kernels for them.",
            run=each(software.torch_gpus),
            playbook="pytorch",
        ),
        "compute": Check(
            "With `--deep`, fails if a matrix product on a GPU differs from the processor's.",
            run=each(software.compute),
        ),
        "compute-speed": Check(
            "With `--deep`, warns if a GPU multiplies or copies at under 80% of the speed of its equals.",
            run=odd_gpu.speed,
        ),
        "compute-agreement": Check(
            "With `--deep`, fails if equal GPUs' products differ in any bit.", run=odd_gpu.agreement
        ),
        "vllm": Check("Fails if the job uses vLLM, and it is missing or older than 0.11.", run=each(software.vllm)),
        "variables": Check(
            "Warns if a variable that slows training is set, such as `HIP_LAUNCH_BLOCKING`.",
            run=each(software.variables),
        ),
    },
    "Drift": {
        "same-kernel": Check(
            "Warns if the nodes run different kernels.", run=alike(software.kernel_of, "Boot one kernel everywhere.")
        ),
        "same-driver": Check(
            "Warns if the nodes have different GPU drivers.",
            run=alike(software.driver_of, f"{_ONE_VERSION}, then reboot; on AMD, `orch play rocm`."),
        ),
        "same-rocm": Check(
            "Warns if the nodes have different ROCm releases, unless the job has a container.",
            run=alike(software.rocm_of, f"{_ONE_VERSION}: `orch play rocm`."),
        ),
        "same-vbios": Check(
            "Warns if the GPUs' firmware differs between nodes.",
            run=alike(software.gpu_firmware_of, "Ask the server's maker for one firmware bundle."),
        ),
        "same-firmware": Check(
            "Warns if the RDMA adapters' firmware differs between nodes.",
            run=alike(software.hca_firmware_of, f"{_ONE_VERSION}, with the HCA vendor's tool."),
        ),
        "same-torch": Check("Warns if the job's torch differs between nodes.", run=within_roles(software.same_torch)),
        "same-rccl": Check(
            "Warns if the job's RCCL or NCCL differs between nodes.",
            run=within_roles(alike(software.collective_of, drift.SAME_TORCH)),
        ),
        "same-image": Check(
            "Warns if the image's name stands for different images on different nodes.",
            run=within_roles(alike(software.image_of, "Pull the image again on every node, or name it by its digest.")),
        ),
        "same-settings": Check(
            "Warns if an `NCCL_*` or `RCCL_*` setting that must agree differs between nodes.", run=software.settings
        ),
        "same-code": Check(
            "Warns if the workdir's git commit or uncommitted edits differ between nodes, unless the job has `sync`.",
            run=alike(software.code_of, "Check out one commit everywhere, or let `sync` copy the code."),
        ),
    },
}


def findings(nodes: Sequence[Observations], answered: Mapping[str, NodeAnswers]) -> list[Finding]:
    """Runs every check. `answered` holds, by name, the answers of the checks that have no `run`."""
    found = []
    for area in AREAS.values():
        for name, check in area.items():
            answers = check.run(nodes) if check.run else answered.get(name, ())
            found += folded(name, answers)
    return found
