"""All that was learnt about one node, and about the cluster. The checks are pure functions of these."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from orchestrator.health import basics, smi
from orchestrator.health.inside import JobEnvironment
from orchestrator.health.model import SKIPPED, Answer, Answers, NodeAnswers
from orchestrator.inventory.model import Job
from orchestrator.node.gpu_names import name_gpus, name_several
from orchestrator.node.protocol.facts import Card
from orchestrator.node.protocol.health import Condition, ImageState
from orchestrator.node.protocol.roles import ONLY_ROLE
from orchestrator.plan.facts import Facts, Gpu, HcaPort
from orchestrator.plan.gpus import for_training
from orchestrator.plan.hcas import TURNED_OFF, is_internal
from orchestrator.plan.model import NodePlan

_HELD_BYTES = 1 << 30  # an idle MI300X shows 0.3 GiB in use
NO_WAY_IN = Answer(SKIPPED, "the job's environment could not be entered")


@dataclass
class Observations:
    """Everything that doctor has learnt about one node."""

    facts: Facts
    job: Job = field(default_factory=Job)
    condition: Condition = field(default_factory=Condition)  # the state of its devices, which only doctor reads
    inside: JobEnvironment = field(default_factory=JobEnvironment)
    container: ImageState = field(default_factory=ImageState)
    env: dict[str, str] = field(default_factory=dict)  # what orch would export
    plan: NodePlan | None = None  # None where the cluster has no plan
    clock_offset: float = 0.0  # seconds by which its clock is ahead of the controller's
    deep: bool = False
    workdir: str | None = None
    role: str = ONLY_ROLE

    @property
    def name(self) -> str:
        return self.facts.name

    @cached_property
    def cards(self) -> list[Card]:
        """The readings of each card, from the kernel and the vendor's tools together. Its place is not its number."""
        outputs = {name: output.text for name, output in self.condition.tools.items() if output.code == 0}
        return smi.cards([] if self._has_nvidia else self.condition.cards, outputs)

    @property
    def _has_nvidia(self) -> bool:
        return any(gpu.vendor == "nvidia" for gpu in self.facts.gpus)

    @cached_property
    def gpus(self) -> list[Gpu]:
        """The GPUs that the kernel lists, completed from the tools, without a processor's own GPU beside cards."""
        listed = for_training(self.facts.gpus)
        if not listed:
            return [Gpu(index, "amd", card.model, card.target) for index, card in enumerate(self.cards)]
        targets = {card.target for card in self.cards} - {""}
        common_target = targets.pop() if len(targets) == 1 else ""
        return [replace(gpu, target=gpu.target or common_target) for gpu in listed]

    @cached_property
    def addresses(self) -> dict[int, str]:
        """The PCI address of each GPU, by the number that `gpus` takes. It is empty text where it is unknown."""
        listed = self.gpus if self._has_nvidia else self.facts.gpus
        if not listed:
            return {place: card.pci for place, card in enumerate(self.cards)}
        return {gpu.index: gpu.pci for gpu in listed}

    def name_gpus(self, numbers: Iterable[int]) -> str:
        """Names GPUs for a message, as in `GPU 2 (0000:03:00.0)`."""
        return name_several({number: self.addresses.get(number, "") for number in numbers})

    def torch_gpu(self, place: int) -> dict[str, str]:
        """Returns the `kind` and the `pci` address of torch's GPU at this place, as far as it told them."""
        devices = self.torch.get("devices", ())
        return devices[place] if place < len(devices) else {}

    def name_torch_gpus(self, places: Iterable[int]) -> str:
        """Names GPUs that are given as torch counts them. It counts only those that the job sees, from 0."""
        planned = self.plan.gpus if self.plan and len(self.plan.gpus) == self.torch.get("gpus") else ()
        numbers = []
        for place in places:
            number = planned[place] if planned else place
            address = self.torch_gpu(place).get("pci")
            on_card = [other for other in self.addresses if self.addresses[other] == address]
            numbers.append(on_card[0] if on_card and number not in on_card else number)  # `setup` may choose others
        return self.name_gpus(numbers)

    def name_cards(self, places: Iterable[int]) -> str:
        """Names the GPUs of the cards at these places in `cards`."""
        numbers = []
        unnumbered = []
        for place in places:
            address = self.cards[place].pci
            if on_card := self._numbers_on_card(place):
                numbers += on_card
            else:
                unnumbered.append(name_gpus([], address) if address else f"card {place} of the vendor's tool")
        return ", ".join(filter(None, [self.name_gpus(numbers), *unnumbered]))

    def is_left_out(self, place: int) -> bool:
        """True if the job surely uses no GPU of the card at this place in `cards`."""
        if isinstance(self.job.gpus, int):  # a run takes whichever are free
            return False
        numbers = self._numbers_on_card(place)
        return bool(numbers and self.plan and self.plan.gpus and set(numbers).isdisjoint(self.plan.gpus))

    def _numbers_on_card(self, place: int) -> list[int]:
        """Returns the numbers of the GPUs of the card at this place in `cards`, or none if they are unknown."""
        address = self.cards[place].pci
        on_card = [number for number, other in self.addresses.items() if address and other == address]
        if not on_card and (self._has_nvidia or not self.facts.gpus):  # then the numbers come from the same list
            return [place]
        return on_card

    @property
    def vendor(self) -> str:
        """`amd`, `nvidia`, or empty on a node without GPUs. It is known even where the driver is missing."""
        on_bus = [vendor for vendor, _ in self.condition.on_bus.values()]
        return self.gpus[0].vendor if self.gpus else max(on_bus, default="")

    @property
    def active_ports(self) -> list[HcaPort]:
        return [port for port in self.facts.hcas if port.state == "ACTIVE" and not is_internal(port)]

    @property
    def rdma_is_off(self) -> bool:
        """True if the user has turned RDMA off for the job."""
        return bool(self.plan and TURNED_OFF in self.plan.left_out.values())

    @property
    def rdma_ports(self) -> list[HcaPort]:
        """The ports that the job would use, or all ACTIVE ones if it could use RDMA but would choose none."""
        chosen = [port for port in self.active_ports if self.plan and port.name in self.plan.hcas]
        return [] if self.rdma_is_off else chosen or self.active_ports

    @property
    def torch(self) -> dict[str, Any]:
        """What `torch_probe.py` reported from the job's Python."""
        return self.inside.python

    @cached_property
    def settings(self) -> dict[str, str]:
        """The libraries' variables as the job will have them, including what `setup` changes if it ran."""
        if self.inside.trouble or not self.inside.values:
            return basics.settings(self.facts, self.env)
        return basics.over_conf(self.facts, self.inside.env)

    @property
    def held(self) -> list[int]:
        """The places in `cards` of those whose memory some process holds."""
        return [index for index, card in enumerate(self.cards) if (card.memory_used or 0) > _HELD_BYTES]

    @property
    def in_use(self) -> bool:
        return bool(self.held or self.condition.runs)


ClusterCheck = Callable[[Sequence[Observations]], NodeAnswers]


def within_roles(check: ClusterCheck) -> ClusterCheck:
    """Makes a check compare only the nodes of one role with each other. Roles may differ on purpose."""

    def check_every_role(nodes: Sequence[Observations]) -> NodeAnswers:
        for role in dict.fromkeys(node.role for node in nodes):
            yield from check([node for node in nodes if node.role == role])

    return check_every_role


def each(check: Callable[[Observations], Answers]) -> ClusterCheck:
    """Turns a check of one node into a check of the cluster."""

    def check_every_node(nodes: Sequence[Observations]) -> NodeAnswers:
        for node in nodes:
            for answer in check(node):
                yield node.name, answer

    return check_every_node
