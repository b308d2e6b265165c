"""Step 12: what the topology says of each card, and whether the cards' own folders agree."""

from __future__ import annotations

from ...report import Step
from ..sysfs import PCI_DEVICES
from ..topology import PARTITIONS_IN_MODE, Card, Topology

# The other properties include the card's serial number and its place in the machine.
SAVED_PROPERTIES = ("device_id", "gfx_target_version", "simd_count", "num_xcc", "fw_version")


def describe(step: Step, topology: Topology) -> None:
    cards = topology.cards
    for card in cards:
        _describe_card(step, card)
    if topology.refused_nodes:
        step.note(
            f"The kernel refuses {topology.refused_nodes} more of its nodes, as it does inside a "
            "job. Those are not checked."
        )

    minors = [node.minor for card in cards for node in card.nodes]
    if len(set(minors)) < len(minors):
        step.fail("Two devices have the same render node.")
    numbers = [card.card_number for card in cards if card.card_number is not None]
    if numbers != sorted(numbers):
        step.note(
            "The card numbers are not in PCI order. With AutoDetect=rsmi, Slurm's order then "
            "depends on the version of ROCm."
        )
    elif len(cards) > 1:
        step.note("The card numbers are in PCI order.")


def _describe_card(step: Step, card: Card) -> None:
    mode = f", mode {card.mode} and {card.memory_mode}" if card.mode else ""
    minors = ", ".join(str(node.minor) for node in card.nodes)
    step.note(
        f"{card.name}: {card.model or 'no product_name'} (device {card.device_id:#06x}){mode}. "
        f"Card number {card.card_number}. Render minors: {minors}."
    )
    ids = [f"{node.properties.get('unique_id', 0):016x}" for node in card.nodes]
    step.data[card.name] = {
        "mode": card.mode,
        "memory_mode": card.memory_mode,
        "card_number": card.card_number,
        "memory_mib": card.memory_mib,
        "has_unique_id": card.unique_id is not None,
        "nodes": [
            {
                "node": node.number,
                "partition": node.partition,
                "minor": node.minor,
                "memory_mib": node.memory_mib,
                "has_the_cards_id": node_id == card.unique_id,
                "xgmi_bandwidth_to_node": node.links,
                **{name: node.properties.get(name) for name in SAVED_PROPERTIES},
            }
            for node, node_id in zip(card.nodes, ids)
        ],
    }

    if not (PCI_DEVICES / card.address).is_dir():
        step.fail(f"{card.name} is in the topology, but not on the PCI bus.")
    if card.mode not in (None, "CPX", *PARTITIONS_IN_MODE):
        step.fail(f"{card.name} has the partition mode {card.mode}, which sgpu does not know.")
    partitions = [node.partition for node in card.nodes]
    most = PARTITIONS_IN_MODE.get(card.mode or "SPX", 8)
    if len(set(partitions)) < len(partitions) or partitions[-1] >= most:
        step.fail(f"{card.name} has the partitions {partitions}, which do not fit its mode.")
    elif len(partitions) < card.partitions:
        step.note(f"{card.name} shows only the partitions {partitions}.")
    if len({node.dies for node in card.nodes}) > 1:
        step.fail(f"The partitions of {card.name} differ in size, but sgpu gives equal shares.")
