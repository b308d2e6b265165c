"""Finds the cards and their partitions in the topology of KFD, AMD's compute driver.

Nothing here reads a sensor.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from .sysfs import MIB, PCI_DEVICES, optional_text

KFD = Path("/sys/class/kfd/kfd")
NODES = KFD / "topology/nodes"
XGMI_LINK = 11
# These ids are in the amdgpu driver's PCI table.
MI210_IDS = (0x740F, 0x7410)
MI250_IDS = (0x7408, 0x740C)
MI300A_ID = 0x74A0
PARTITIONS_IN_MODE = {"SPX": 1, "DPX": 2, "TPX": 3, "QPX": 4}


class Node(NamedTuple):
    """A whole card, or one partition of it."""

    number: int
    gpu_id: str | None
    partition: int
    properties: dict[str, int]
    memory_mib: float | None
    # This has the bandwidth of each xGMI link, by the number of the node that it leads to.
    links: dict[int, int]

    @property
    def minor(self) -> int:
        return self.properties["drm_render_minor"]

    @property
    def dies(self) -> int:
        return self.properties.get("num_xcc", 1)


class Card(NamedTuple):
    # Cards are counted from 0, in the order of their PCI addresses.
    position: int
    address: str
    nodes: list[Node]
    model: str | None
    mode: str | None
    memory_mode: str | None
    card_number: int | None
    unique_id: str | None
    serial_number: str | None
    memory_mib: float | None

    @property
    def name(self) -> str:
        return f"GPU {self.position}"

    @property
    def device_id(self) -> int:
        return self.nodes[0].properties.get("device_id", 0)

    @property
    def is_partitioned(self) -> bool:
        return self.mode not in (None, "SPX") or len(self.nodes) > 1

    @property
    def partitions(self) -> int:
        """In CPX mode this is too low if the topology lacks the card's last partition."""
        return PARTITIONS_IN_MODE.get(self.mode or "", self.nodes[-1].partition + 1)

    def name_of(self, node: Node) -> str:
        return f"{self.name}, partition {node.partition}" if self.is_partitioned else self.name


class Topology(NamedTuple):
    cards: list[Card]
    # The kernel refuses the nodes that the device cgroup denies, as it does inside a job.
    refused_nodes: int


def has_gpu() -> bool:
    return any(optional_text(path) not in (None, "0") for path in NODES.glob("*/gpu_id"))


def read() -> Topology:
    by_address: dict[str, list[Node]] = {}
    refused = 0
    for folder in NODES.glob("*"):
        properties = _properties(folder)
        if not properties:
            refused += 1
        elif properties.get("simd_count"):
            address, partition = _place(properties)
            by_address.setdefault(address, []).append(_node(folder, partition, properties))
    places = enumerate(sorted(by_address))
    return Topology([_card(index, each, by_address[each]) for index, each in places], refused)


def partitions_with_processes(card: Card) -> list[int]:
    """A process has a file for every GPU that it may see, so only one with memory counts."""

    def has_memory(node: Node) -> bool:
        patterns = (f"proc/*/vram_{node.gpu_id}", f"proc/*/context_*/vram_{node.gpu_id}")
        files = (file for pattern in patterns for file in KFD.glob(pattern))
        return any(optional_text(file) not in (None, "0") for file in files)

    return [node.partition for node in card.nodes if has_memory(node)]


def _properties(folder: Path) -> dict[str, int]:
    lines = (line.split() for line in (optional_text(folder / "properties") or "").splitlines())
    return {words[0]: int(words[1]) for words in lines if len(words) == 2 and words[1].isdigit()}


def _place(properties: dict[str, int]) -> tuple[str, int]:
    """The driver puts a partition's number where a PCI address has its function."""
    location = properties["location_id"]
    slot = f"{properties.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 0x1F:02x}"
    function = location & 7
    # A real function, such as a virtual one, has the render node in its own folder.
    if (PCI_DEVICES / f"{slot}.{function}/drm/renderD{properties['drm_render_minor']}").exists():
        return f"{slot}.{function}", 0
    return f"{slot}.0", function


def _node(folder: Path, partition: int, properties: dict[str, int]) -> Node:
    memory = _properties(folder / "mem_banks/0").get("size_in_bytes")
    links = [_properties(link) for link in folder.glob("io_links/*")]
    return Node(
        number=int(folder.name),
        gpu_id=optional_text(folder / "gpu_id"),
        partition=partition,
        properties=properties,
        memory_mib=None if memory is None else memory / MIB,
        links={
            link["node_to"]: link.get("max_bandwidth", 0)
            for link in links
            if link.get("type") == XGMI_LINK
        },
    )


def _card(position: int, address: str, nodes: list[Node]) -> Card:
    folder = PCI_DEVICES / address
    memory = optional_text(folder / "mem_info_vram_total")
    return Card(
        position=position,
        address=address,
        nodes=sorted(nodes, key=lambda node: node.partition),
        model=optional_text(folder / "product_name") or None,
        mode=optional_text(folder / "current_compute_partition"),
        memory_mode=optional_text(folder / "current_memory_partition"),
        card_number=next((int(path.name[4:]) for path in folder.glob("drm/card[0-9]*")), None),
        unique_id=optional_text(folder / "unique_id") or None,
        serial_number=optional_text(folder / "serial_number") or None,
        memory_mib=int(memory) / MIB if memory else None,
    )
