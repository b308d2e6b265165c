"""Step 20: whether `sgpu gpus` shows the cards, the partitions and the readings of the files."""

from __future__ import annotations

from typing import Any

from ...report import Step
from ..comparison import Comparison
from ..watch import Watch, power_source


def judge(step: Step, watches: list[Watch], listed: list[dict[str, Any]]) -> None:
    gpus = [gpu for gpu in listed if gpu.get("vendor") == "amd"]
    if len(gpus) > len(watches):
        step.fail(f"sgpu lists {len(gpus)} AMD cards, and the topology has {len(watches)}.")
    uuids = [device["uuid"] for gpu in gpus for device in (gpu, *gpu["mig_instances"])]
    if len(set(uuids)) < len(uuids):
        step.fail("sgpu gives two devices the same UUID.")

    by_minor = {gpu["minor"]: gpu for gpu in gpus}
    for watch in watches:
        gpu = by_minor.get(watch.card.nodes[0].minor)
        if watch.is_unreadable:
            step.cannot_judge(f"{watch.why_unseen}")
        elif not gpu:
            step.fail(f"sgpu does not list {watch.name}.")
        else:
            comparison = Comparison(step, "sgpu", watch.name)
            _compare_identity(comparison, watches, watch, gpu)
            _compare_readings(comparison, watches, watch, gpu)
            step.confirm(f"{watch.name}: {comparison.agreeing} figures agree.")


def _compare_identity(
    comparison: Comparison, watches: list[Watch], watch: Watch, gpu: dict[str, Any]
) -> None:
    card, parts = watch.card, gpu["mig_instances"]
    if card.model:
        comparison.same("name", gpu["name"], card.model)
    # sgpu names a card by its place if its id is missing, or is also that of another card.
    is_unique = [each.card.unique_id for each in watches].count(card.unique_id) == 1
    if card.unique_id and int(card.unique_id, 16) and is_unique:
        comparison.same("UUID", gpu["uuid"], f"GPU-{card.unique_id}")
    comparison.rounded("total memory", gpu["memory_total_mib"], card.memory_mib)
    nodes = card.nodes if card.is_partitioned else []
    minors = [node.minor for node in nodes]
    comparison.same("partitions' render minors", [part["minor"] for part in parts], minors)
    for node, part in zip(nodes, parts):
        figure = f"memory of partition {node.partition}"
        comparison.rounded(figure, part["memory_total_mib"], node.memory_mib)


def _compare_readings(
    comparison: Comparison, watches: list[Watch], watch: Watch, gpu: dict[str, Any]
) -> None:
    if watch.has_slept:
        return
    comparison.in_range("temperature", gpu["temperature_celsius"], watch, "celsius")
    if not watch.card.is_partitioned:
        comparison.in_range("utilization", gpu["utilization_percent"], watch, "busy_percent")
        comparison.in_range("memory in use", gpu["memory_used_mib"], watch, "memory_used_mib")
    source, part = power_source(watches, watch)
    if source and source.snapshot:
        comparison.in_range("power", gpu["power_watts"], source, "watts", part)
        limit = source.snapshot.power_limit_watts
        comparison.rounded("power limit", gpu["power_limit_watts"], part * limit if limit else None)
