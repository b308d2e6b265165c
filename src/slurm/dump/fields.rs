//! One row of a dump in any format, as text under the names of sacct's columns.

use std::collections::HashMap;

/// The position of each column, by its name in lower case.
pub type Columns = HashMap<String, usize>;

pub struct Fields<'a> {
    pub columns: &'a Columns,
    pub values: Vec<String>,
    /// The positions of the values that sacct cut to the width of their column.
    pub cut: Vec<usize>,
}

impl Fields<'_> {
    /// Returns None if there is no such column, or if its value is cut.
    pub fn find(&self, name: &str) -> Option<&str> {
        let column = self.columns.get(name).filter(|column| !self.cut.contains(column))?;
        self.values.get(*column).map(String::as_str)
    }

    pub fn get(&self, name: &str) -> &str {
        self.find(name).unwrap_or_default().trim()
    }

    /// Reads a whole number, which a spreadsheet may have turned into a decimal.
    pub fn number(&self, name: &str) -> Option<u32> {
        let text = self.get(name);
        text.strip_suffix(".0").unwrap_or(text).parse().ok()
    }

    /// Returns the start of a value that is cut, without the `+` that marks the cut.
    pub fn cut_value(&self, name: &str) -> Option<&str> {
        let column = self.columns.get(name).filter(|column| self.cut.contains(column))?;
        self.values.get(*column)?.strip_suffix('+')
    }
}
