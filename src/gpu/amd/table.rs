//! Decodes `gpu_metrics`, the binary table in which a card's firmware gives its running totals.
//!
//! The table is little-endian. It begins with its size in two bytes, and its version in two more.
//! The layouts are those of `kgd_pp_interface.h` in Linux.

use std::collections::BTreeMap;

/// A partition's entry has room for this many dies, and a table for this many partitions.
const MAX_DIES: usize = 8;
const XGMI_LINKS: usize = 8;

/// A counter, which starts again from 0 when it has used up its bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Total {
    pub value: u64,
    pub bits: u32,
}

impl Total {
    /// A counter that was reset seems to have grown by a huge amount, so the caller must check the
    /// result against the time that has passed.
    pub fn growth_since(self, earlier: Self) -> u64 {
        self.value.wrapping_sub(earlier.value) & all_ones(self.bits)
    }
}

fn all_ones(bits: u32) -> u64 {
    u64::MAX >> (u64::BITS - bits)
}

pub type XgmiTotals = [Option<Total>; XGMI_LINKS];

/// Each field is None if the version lacks it, or the firmware marks it as unknown.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MetricsTable {
    /// The N of version 1.N.
    pub revision: u8,
    /// It counts 65,536ths of a joule.
    pub energy: Option<Total>,
    /// These two grow by the percentage of activity at each tick.
    pub busy: Option<Total>,
    pub memory_busy: Option<Total>,
    /// A tick is about a millisecond.
    pub ticks: Option<Total>,
    /// It counts tens of nanoseconds.
    pub firmware_time: Option<Total>,
    pub throttled: ThrottledTicks,
    pub busy_by_die: BusyByDie,
    /// These two have the KiB that have crossed each link to another GPU.
    pub xgmi_read: XgmiTotals,
    pub xgmi_written: XgmiTotals,
}

/// The ticks in which the card was slowed, by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ThrottledTicks {
    /// The board has told the card to slow down.
    pub external_signal: Option<Total>,
    pub power: Option<Total>,
    /// The heat of the socket, of the voltage regulator and of the memory.
    pub heat: [Option<Total>; 3],
}

impl ThrottledTicks {
    /// Every version has the five counters in the same order.
    fn from_position(counter: impl Fn(usize) -> Option<Total>) -> Self {
        Self { external_signal: counter(0), power: counter(1), heat: [2, 3, 4].map(counter) }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum BusyByDie {
    #[default]
    Absent,
    /// Each partition has a list of its own dies.
    ByPartition(Vec<Vec<Option<Total>>>),
    /// The card has one list. The driver gives each partition the next dies in it.
    InOrder(Vec<Option<Total>>),
}

impl BusyByDie {
    /// Returns None unless all of the partition's dies have a counter.
    pub fn of_partition(&self, partition: u32, dies: u32) -> Option<Vec<Total>> {
        let partition = partition as usize;
        let dies = dies as usize;
        let totals = match self {
            Self::Absent => return None,
            Self::ByPartition(lists) => lists.get(partition)?.get(..dies)?,
            Self::InOrder(list) => list.get(partition * dies..(partition + 1) * dies)?,
        };
        totals.iter().copied().collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableError {
    /// APUs and cards before MI100 have other versions, and a later driver may too.
    UnknownVersion { format: u8, revision: u8 },
    /// The table is cut short, or its size is not that of its version.
    Malformed,
}

/// The offsets of the fields in a version before 1.9.
struct FixedLayout {
    size: usize,
    energy: usize,
    /// The counter of memory activity comes right after this one.
    busy: usize,
    firmware_time: usize,
    /// The five counters of throttling come right after this one.
    ticks: Option<usize>,
    dies: Option<DieOffsets>,
    /// The data written over each link comes right after the data read.
    xgmi: Option<usize>,
}

struct DieOffsets {
    first: usize,
    per_partition: usize,
}

fn fixed_layout(revision: u8) -> Option<FixedLayout> {
    let early = |size, energy, busy, firmware_time, xgmi| FixedLayout {
        xgmi,
        size,
        energy,
        busy,
        firmware_time,
        ticks: None,
        dies: None,
    };
    let with_ticks = |layout, ticks, first, per_partition| FixedLayout {
        ticks: Some(ticks),
        dies: Some(DieOffsets { first, per_partition }),
        ..layout
    };
    Some(match revision {
        3 => early(120, 24, 80, 96, None),
        4 => early(288, 24, 56, 232, Some(104)),
        5 => early(360, 88, 120, 304, Some(176)),
        6 => with_ticks(early(1664, 16, 68, 256, Some(128)), 32, 416, 168),
        7 => with_ticks(early(2208, 24, 76, 288, Some(136)), 40, 448, 232),
        8 => with_ticks(early(3872, 24, 76, 288, Some(136)), 40, 464, 440),
        _ => return None,
    })
}

pub fn decode(bytes: &[u8]) -> Result<MetricsTable, TableError> {
    let [size_low, size_high, format, revision, ..] = *bytes else {
        return Err(TableError::Malformed);
    };
    let size = usize::from(u16::from_le_bytes([size_low, size_high]));
    let table = bytes.get(..size).ok_or(TableError::Malformed)?;
    let decoded = match (format, revision, fixed_layout(revision)) {
        (1, 9, _) => decode_tagged(table),
        (1, _, Some(layout)) => (size == layout.size).then(|| decode_fixed(table, &layout)),
        _ => return Err(TableError::UnknownVersion { format, revision }),
    };
    Ok(MetricsTable { revision, ..decoded.ok_or(TableError::Malformed)? })
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// The firmware sets every bit of a field that it does not know.
fn total(bytes: &[u8]) -> Option<Total> {
    let total = Total { value: number(bytes), bits: 8 * bytes.len() as u32 };
    (total.value != all_ones(total.bits)).then_some(total)
}

fn decode_fixed(table: &[u8], layout: &FixedLayout) -> MetricsTable {
    let u32_at = |offset: usize| total(table.get(offset..offset + 4)?);
    let u64_at = |offset: usize| total(table.get(offset..offset + 8)?);
    let busy_by_die = layout.dies.as_ref().map_or(BusyByDie::Absent, |dies| {
        let of_partition = |partition: usize| {
            let start = dies.first + partition * dies.per_partition;
            (0..MAX_DIES).map(|die| u64_at(start + 8 * die)).collect()
        };
        BusyByDie::ByPartition((0..MAX_DIES).map(of_partition).collect())
    });
    MetricsTable {
        energy: u64_at(layout.energy),
        busy: u32_at(layout.busy),
        memory_busy: u32_at(layout.busy + 4),
        ticks: layout.ticks.and_then(u32_at),
        firmware_time: u64_at(layout.firmware_time),
        throttled: ThrottledTicks::from_position(|nth| u32_at(layout.ticks? + 4 * (nth + 1))),
        busy_by_die,
        xgmi_read: std::array::from_fn(|link| u64_at(layout.xgmi? + 8 * link)),
        xgmi_written: std::array::from_fn(|link| u64_at(layout.xgmi? + 8 * (XGMI_LINKS + link))),
        ..MetricsTable::default()
    }
}

/// The ids of version 1.9's entries.
mod id {
    pub const ENERGY: usize = 7;
    pub const TICKS: usize = 9;
    pub const FIRST_THROTTLE: usize = 10;
    pub const BUSY: usize = 20;
    pub const MEMORY_BUSY: usize = 21;
    pub const XGMI_READ: usize = 29;
    pub const XGMI_WRITTEN: usize = 30;
    pub const FIRMWARE_TIME: usize = 32;
    pub const BUSY_BY_DIE: usize = 43;
}

/// Version 1.9 has a count of entries, and then each entry's tag and values. Linux has widened
/// counters without changing the version, so each width is taken from its tag.
fn decode_tagged(table: &[u8]) -> Option<MetricsTable> {
    let count = number(table.get(4..8)?);
    let mut rest = table.get(8..)?;
    let mut entries: BTreeMap<usize, Vec<Option<Total>>> = BTreeMap::new();
    for _ in 0..count {
        let (tag, after_tag) = rest.split_at_checked(8)?;
        let bits = |first: u32, length: u32| (number(tag) >> first & all_ones(length)) as usize;
        let value_count = bits(0, 10);
        // The types are u8, s8, u16, s16 and so on, up to s64.
        let width = *[1, 2, 4, 8].get(bits(20, 4) / 2)?;
        let (values, after_values) = after_tag.split_at_checked(value_count * width)?;
        entries.insert(bits(10, 10), values.chunks(width).map(total).collect());
        rest = after_values;
    }
    let single = |id: usize| *entries.get(&id)?.first()?;
    // Some cards give a single value in place of the list, and its unit is not known.
    let links = |id: usize| XgmiTotals::try_from(entries.get(&id)?.as_slice()).ok();
    Some(MetricsTable {
        xgmi_read: links(id::XGMI_READ).unwrap_or_default(),
        xgmi_written: links(id::XGMI_WRITTEN).unwrap_or_default(),
        energy: single(id::ENERGY),
        busy: single(id::BUSY),
        memory_busy: single(id::MEMORY_BUSY),
        ticks: single(id::TICKS),
        firmware_time: single(id::FIRMWARE_TIME),
        throttled: ThrottledTicks::from_position(|nth| single(id::FIRST_THROTTLE + nth)),
        busy_by_die: (entries.get(&id::BUSY_BY_DIE).cloned())
            .map_or(BusyByDie::Absent, BusyByDie::InOrder),
        ..MetricsTable::default()
    })
}

#[cfg(test)]
#[path = "table_tests.rs"]
mod tests;
