use super::*;
use crate::fuzz::mutate;

/// A table in which every field is unknown.
fn blank(size: u16, revision: u8) -> Vec<u8> {
    let mut table = vec![0xff; size.into()];
    table[..2].copy_from_slice(&size.to_le_bytes());
    table[2..4].copy_from_slice(&[1, revision]);
    table
}

/// Each entry is an id, the width of its values in bytes, and the values.
fn tagged(entries: &[(u64, usize, &[u64])]) -> Vec<u8> {
    let mut body = (entries.len() as u32).to_le_bytes().to_vec();
    for (id, width, values) in entries {
        let kind = 2 * u64::from(width.ilog2());
        body.extend((values.len() as u64 | id << 10 | kind << 20).to_le_bytes());
        body.extend(values.iter().flat_map(|value| value.to_le_bytes()[..*width].to_vec()));
    }
    [&(body.len() as u16 + 4).to_le_bytes()[..], &[1, 9], &body].concat()
}

fn example_1_9(counter_width: usize) -> Vec<u8> {
    tagged(&[
        (0, 2, &[55]),
        (7, 8, &[1 << 40]),
        (9, counter_width, &[5000]),
        (11, counter_width, &[250]),
        (20, counter_width, &[300_000]),
        (43, 8, &[1, 2, 3, 4, 5, 6, u64::MAX, u64::MAX]),
    ])
}

fn values(totals: Option<Vec<Total>>) -> Option<Vec<u64>> {
    Some(totals?.iter().map(|total| total.value).collect())
}

#[test]
fn a_counter_that_wraps_gives_its_true_growth() {
    let at = |value| Total { value, bits: 32 };
    assert_eq!(at(50).growth_since(at(u64::from(u32::MAX) - 49)), 100);
}

#[test]
fn version_1_9_takes_each_width_from_its_tag() {
    for width in [4, 8] {
        let table = decode(&example_1_9(width)).unwrap();
        let total = |value| Some(Total { value, bits: 8 * width as u32 });
        assert_eq!(
            [table.ticks, table.busy, table.throttled.power],
            [5000, 300_000, 250].map(total)
        );
        assert_eq!((table.energy.unwrap().value, table.memory_busy), (1 << 40, None));
        assert_eq!(values(table.busy_by_die.of_partition(1, 2)), Some(vec![3, 4]));
        assert_eq!(table.busy_by_die.of_partition(3, 2), None);
    }
}

#[test]
fn a_field_with_every_bit_set_is_unknown() {
    for (size, revision) in [(120, 3), (288, 4), (360, 5), (1664, 6), (2208, 7), (3872, 8)] {
        let table = decode(&blank(size, revision)).unwrap();
        assert_eq!([table.energy, table.busy, table.ticks, table.firmware_time], [None; 4]);
        assert_eq!(table.busy_by_die.of_partition(0, 1), None);
    }
}

#[test]
fn a_table_that_is_not_whole_or_not_known_gives_no_figure() {
    let whole = example_1_9(4);
    let mut too_many_entries = whole.clone();
    too_many_entries[4] += 1;
    for table in [&[][..], &whole[..40], &too_many_entries, &blank(1600, 6), &[0xff; 4096]] {
        assert_eq!(decode(table), Err(TableError::Malformed));
    }
    let unknown = TableError::UnknownVersion { format: 1, revision: 10 };
    assert_eq!(decode(&blank(400, 10)), Err(unknown));
}

#[test]
fn fuzzed_tables_never_panic() {
    let seeds = [example_1_9(4), example_1_9(8), blank(120, 3), blank(1664, 6), blank(3872, 8)];
    let read = |bytes: &[u8]| drop(decode(bytes).map(|table| table.busy_by_die.of_partition(7, 8)));
    mutate(&seeds, |bytes| {
        read(bytes);
        // Most mutations change the length, and would get no further than the check of the size.
        if let Some(body) = bytes.get(2..) {
            read(&[&(bytes.len() as u16).to_le_bytes(), body].concat());
        }
    });
}
