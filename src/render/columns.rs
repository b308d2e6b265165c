//! A column: its names, and how to read its value from a row.

use super::Cell;

pub struct Column<R> {
    /// The JSON field and the CSV header. Scripts rely on it, so it never changes.
    pub key: &'static str,
    pub title: &'static str,
    /// The title that an earlier release printed. `-o` and `--sort` still accept it.
    former_title: Option<&'static str>,
    /// Gives None where the value is unknown.
    pub cell: fn(&R) -> Option<Cell>,
}

// Deriving these would require `R: Copy`.
impl<R> Clone for Column<R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<R> Copy for Column<R> {}

pub const fn column<R>(
    key: &'static str,
    title: &'static str,
    cell: fn(&R) -> Option<Cell>,
) -> Column<R> {
    Column { key, title, former_title: None, cell }
}

impl<R> Column<R> {
    /// Keeps a released title working as a name for this column.
    pub const fn formerly(self, title: &'static str) -> Self {
        Self { former_title: Some(title), ..self }
    }

    fn key_without_unit(&self) -> &'static str {
        self.key.rsplit_once('_').map_or(self.key, |(stem, _unit)| stem)
    }
}

/// Finds a column by its key, with or without its unit, or by its present or former title.
/// Case, dashes and underscores do not matter.
pub fn find<R>(columns: &[Column<R>], name: &str) -> Option<Column<R>> {
    let normalize = |text: &str| text.to_ascii_lowercase().replace(['_', '-', ' '], "");
    let name = normalize(name);
    let find_by = |spelling: fn(&Column<R>) -> &'static str| {
        columns.iter().find(|column| normalize(spelling(column)) == name).copied()
    };
    // A changed title is tried last, so that it cannot take a name away from another column.
    find_by(|column| column.key)
        .or_else(|| find_by(|column| column.former_title.unwrap_or(column.title)))
        .or_else(|| find_by(Column::key_without_unit))
        .or_else(|| find_by(|column| column.title))
}

/// Joins the keys whose condition is true, for use in a [`Layout`](super::Layout).
pub fn keys_where(keys: &[(&str, bool)]) -> String {
    let needed = keys.iter().filter(|(_, is_needed)| *is_needed);
    needed.map(|(key, _)| *key).collect::<Vec<&str>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::render::views::history;

    /// The titles of `sgpu history -e` in the first release, in the order of the columns.
    const RELEASED_TITLES: &str = "JOBID JOBIDRAW CLUSTER NAME USER ACCOUNT PARTITION STATE NODES \
        START END ELAPSED GPUS GPU-MEM GPU-TIME MEASURED BUSY IDLE UNMEASURED UTIL ENERGY \
        ENERGY-TIME POWER ZERO GAUGE SM TENSOR GRAPHICS MEM-ACT POWER-CAPPED HEAT-CAPPED IMPORTED \
        ESTIMATED TEMP CPUS CPU-TIME CPU% RAM RAM-PEAK UID QOS EXIT RESTARTS SUBMIT WAIT LIMIT \
        START-BY END-BY MISSING CONTAINER IMAGE RUNS HW-SLOWED ENERGY-GAUGE";

    #[test]
    fn every_released_and_present_title_names_its_column() {
        let columns = history::columns();
        let key_of = |name: &str| find(&columns, name).map(|column| column.key);
        for (position, title) in RELEASED_TITLES.split(' ').enumerate() {
            assert_eq!(key_of(title), Some(columns[position].key), "{title}");
        }
        for column in &columns {
            assert_eq!(key_of(column.title), Some(column.key), "{}", column.title);
        }
    }
}
