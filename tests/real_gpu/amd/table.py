"""Decodes `gpu_metrics`. The layouts are those of `kgd_pp_interface.h` in Linux."""

from __future__ import annotations

import struct
from typing import NamedTuple

from ..child import CheckError

COUNTS_PER_JOULE = 65536
FIRMWARE_COUNTS_PER_SECOND = 1e8
TAGGED_REVISION = 9
MOST_DIES = 8

# These are the running totals that the check uses, with their ids in version 1.9.
ENERGY, BUSY, MEMORY_BUSY = "energy", "busy", "memory busy"
TICKS, FIRMWARE_TIME = "ticks", "firmware time"
IDS = {7: ENERGY, 20: BUSY, 21: MEMORY_BUSY, 9: TICKS, 32: FIRMWARE_TIME}
BUSY_BY_DIE_ID = 43


class Layout(NamedTuple):
    size: int
    energy: int
    busy: int
    firmware_time: int
    ticks: int | None = None
    first_die: int | None = None
    bytes_per_partition: int = 0


LAYOUTS = {
    3: Layout(120, 24, 80, 96),
    4: Layout(288, 24, 56, 232),
    5: Layout(360, 88, 120, 304),
    6: Layout(1664, 16, 68, 256, 32, 416, 168),
    7: Layout(2208, 24, 76, 288, 40, 448, 232),
    8: Layout(3872, 24, 76, 288, 40, 464, 440),
}


class Table(NamedTuple):
    version: tuple[int, int]
    # A total that the version lacks, or that the firmware marks as unknown, is left out.
    totals: dict[str, int]
    bits: dict[str, int]
    # Version 1.9 has one list for the card, and the earlier ones have a list for each partition.
    die_lists: list[list[int | None]]

    @property
    def is_known(self) -> bool:
        return self.version[0] == 1 and self.version[1] in (*LAYOUTS, TAGGED_REVISION)

    @property
    def dies(self) -> int:
        """The number of dies that have a busy counter."""
        return sum(total is not None for totals in self.die_lists for total in totals)

    def busy_by_die(self, partitions: int, dies_each: int) -> list[int | None]:
        """The dies' busy counters, partition after partition."""
        if len(self.die_lists) == 1:
            return self.die_lists[0][: partitions * dies_each]
        return [total for dies in self.die_lists[:partitions] for total in dies[:dies_each]]


def decode(raw: bytes) -> Table:
    """A table of an unknown version has no totals. A damaged one raises CheckError."""
    if len(raw) < 4:
        raise CheckError(f"The table has only {len(raw)} bytes.")
    size, major, minor = struct.unpack_from("<HBB", raw)
    table = Table((major, minor), {}, {}, [])
    if not table.is_known:
        return table
    if size > len(raw):
        raise CheckError(f"The table has {len(raw)} bytes, but its header says {size}.")
    if minor == TAGGED_REVISION:
        _decode_tagged(table, raw[:size])
    elif size == LAYOUTS[minor].size:
        _decode_fixed(table, raw, LAYOUTS[minor])
    else:
        raise CheckError(f"Table 1.{minor} has {size} bytes, and not {LAYOUTS[minor].size}.")
    return table


def _value(raw: bytes, offset: int, width: int) -> int | None:
    """The firmware sets every bit of a field that it does not know."""
    field = raw[offset : offset + width]
    if len(field) < width:
        raise CheckError("The table ends in the middle of an entry.")
    return None if field == b"\xff" * width else int.from_bytes(field, "little")


def _add(table: Table, name: str, raw: bytes, offset: int, width: int) -> None:
    value = _value(raw, offset, width)
    if value is not None:
        table.totals[name], table.bits[name] = value, 8 * width


def _decode_fixed(table: Table, raw: bytes, layout: Layout) -> None:
    _add(table, ENERGY, raw, layout.energy, 8)
    _add(table, BUSY, raw, layout.busy, 4)
    _add(table, MEMORY_BUSY, raw, layout.busy + 4, 4)
    _add(table, FIRMWARE_TIME, raw, layout.firmware_time, 8)
    if layout.ticks:
        _add(table, TICKS, raw, layout.ticks, 4)
    if layout.first_die:
        for partition in range(MOST_DIES):
            start = layout.first_die + partition * layout.bytes_per_partition
            table.die_lists.append([_value(raw, start + 8 * die, 8) for die in range(MOST_DIES)])


def _decode_tagged(table: Table, raw: bytes) -> None:
    """Each entry has a 64-bit tag, which gives the number, the id and the type of its values."""
    offset = 8
    for _ in range(_value(raw, 4, 4) or 0):
        tag = _value(raw, offset, 8) or 0
        count, entry_id, kind = tag & 0x3FF, tag >> 10 & 0x3FF, tag >> 20 & 0xF
        # The types are u8, s8, u16, s16 and so on, up to s64.
        if not count or kind > 7:
            raise CheckError(f"The table has an entry of no known type at byte {offset}.")
        width, offset = 1 << kind // 2, offset + 8
        values = [_value(raw, offset + index * width, width) for index in range(count)]
        if entry_id in IDS:
            _add(table, IDS[entry_id], raw, offset, width)
        elif entry_id == BUSY_BY_DIE_ID:
            table.die_lists.append(values)
        offset += count * width
