"""Tells a node what to look for when it checks its hardware again before a restart."""

from __future__ import annotations

from orchestrator.hardware.survey import Survey
from orchestrator.inventory.model import Job, Node
from orchestrator.node.protocol.checks import ExpectedHardware
from orchestrator.plan.model import NodePlan
from orchestrator.run.options import LaunchOptions


def of(node: Node, job: Job, planned: NodePlan, survey: Survey, options: LaunchOptions) -> ExpectedHardware:
    return ExpectedHardware(gpus=planned.gpus)
