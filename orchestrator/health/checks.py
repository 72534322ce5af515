"""The list of checks. Their names are in `orch doctor --json`, so they never change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from orchestrator.health import basics, drift, gpu, gpudirect, host, rdma, software, support
from orchestrator.health.model import Finding, Said, folded
from orchestrator.health.observations import ClusterCheck, Observations, each
from orchestrator.health.software import alike

_ONE_VERSION = "Install one version everywhere"
# None marks a check that needs more than the nodes' own answers, and that `examine` makes.
AREAS: dict[str, dict[str, ClusterCheck | None]] = {
    "GPU": {
        "gpu-driver": each(gpu.driver),
        "gpu-tools": each(gpu.tools),
        "gpu-access": each(gpu.access),
        "rocm-support": each(support.rocm_support),
        "gpu-count": gpu.number,
        "gpu-partition": gpu.partition,
        "gpu-ecc": each(gpu.ecc),
        "gpu-temperature": each(gpu.temperature),
        "gpu-pcie": each(gpu.pcie),
        "gpu-memory": each(gpu.memory),
        "fabric-manager": each(gpu.fabric_manager),
    },
    "Host": {
        "connection": None,
        "memlock": each(host.memlock),
        "shm": each(host.shm),
        "numa-balancing": each(host.numa_balancing),
        "iommu": each(lambda node: basics.iommu(node.facts)),
        "acs": each(host.acs),
        "disk": each(host.disk),
        "workdir": each(host.workdir),
        "clock": host.clock,
        "logind": each(lambda node: basics.logind(node.facts)),
        "compiler": each(host.compiler),
    },
    "Network": {
        "pairs": None,
        "mtu": None,
        "rdma-state": rdma.state,
        "rdma-rate": rdma.rate,
        "rdma-gids": each(rdma.gid),
        "rdma-errors": each(rdma.errors),
        "rdma-rails": rdma.rails,
        "rdma-verbs": each(rdma.verbs),
        "rdma-traffic": None,
        "rdma-traffic-class": rdma.traffic_class,
        "gpudirect": each(gpudirect.check),
    },
    "Job": {
        "plan": None,
        "environment": each(software.environment),
        "torch": each(software.torch),
        "torch-gpus": each(software.torch_gpus),
        "compute": each(software.compute),
        "vllm": each(software.vllm),
        "variables": each(software.variables),
    },
    "Drift": {
        "same-kernel": alike(software.kernel_of, "Boot one kernel everywhere."),
        "same-driver": alike(software.driver_of, f"{_ONE_VERSION}, then reboot; on AMD, `orch play rocm`."),
        "same-rocm": alike(software.rocm_of, f"{_ONE_VERSION}: `orch play rocm`."),
        "same-vbios": alike(software.gpu_firmware_of, "Ask the server's maker for one firmware bundle."),
        "same-firmware": alike(software.hca_firmware_of, f"{_ONE_VERSION}, with the HCA vendor's tool."),
        "same-torch": software.same_torch,
        "same-rccl": alike(software.collective_of, drift.SAME_TORCH),
        "same-image": alike(software.image_of, "Pull the image again on every node, or name it by its digest."),
        "same-settings": software.settings,
        "same-code": alike(software.code_of, "Check out one commit everywhere, or let `sync` copy the code."),
    },
}


def findings(nodes: Sequence[Observations], made: Mapping[str, Said]) -> list[Finding]:
    checks = {name: check for area in AREAS.values() for name, check in area.items()}
    return [
        finding
        for name, check in checks.items()
        for finding in folded(name, check(nodes) if check else made.get(name, ()))
    ]
