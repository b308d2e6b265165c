//! Splits the rows of sacct's default format, in which dashes under the header mark the columns.
//!
//! sacct pads each value to a number of bytes, and puts one space after it. It cuts text that is
//! too long, and ends it with `+`. It does not cut a number or a duration, which then pushes the
//! rest of its row to the right.

pub struct FixedColumns {
    widths: Vec<usize>,
    /// For each column, true if its values are padded on the right.
    is_left_aligned: Vec<bool>,
    /// True if an editor has removed the spaces at the ends of the lines.
    is_trimmed: bool,
}

pub fn is_dashes(line: &str) -> bool {
    line.starts_with('-') && line.chars().all(|c| c == '-' || c == ' ')
}

impl FixedColumns {
    /// Returns None if `dashes` is not the line that sacct prints under a header.
    pub fn new(header: &str, dashes: &str) -> Option<Self> {
        if !is_dashes(dashes) {
            return None;
        }
        let widths: Vec<usize> = dashes.split_whitespace().map(str::len).collect();
        let mut is_left_aligned = Vec::new();
        let mut column_end = 0;
        for width in &widths {
            column_end += width + 1;
            let last_byte = header.as_bytes().get(column_end - 2);
            is_left_aligned.push(last_byte.is_none_or(|byte| *byte == b' '));
        }
        (widths.len() > 1).then(|| Self {
            widths,
            is_left_aligned,
            is_trimmed: !dashes.ends_with(' '),
        })
    }

    /// Returns the values up to the first one that does not line up with its column.
    pub fn split(&self, line: &str) -> Vec<String> {
        let mut values = Vec::new();
        let mut rest = line;
        for (width, is_left_aligned) in self.widths.iter().zip(&self.is_left_aligned) {
            let (field, after) = match padded_length(rest, *width) {
                Some(length) => rest.split_at(length),
                None if self.is_trimmed && (*is_left_aligned || rest.is_empty()) => (rest, ""),
                None => break,
            };
            rest = match after.strip_prefix(' ') {
                Some(next_fields) => next_fields,
                None if after.is_empty() => "",
                None => break,
            };
            values.push(field.trim_matches(' ').to_owned());
        }
        if !rest.trim().is_empty() && values.len() == self.widths.len() {
            values.pop();
        }
        values
    }

    /// Returns the positions of the values that fill their column and end in `+`.
    pub fn cut_columns(&self, values: &[String]) -> Vec<usize> {
        let is_cut = |column: &usize| {
            values[*column].ends_with('+') && values[*column].len() >= self.widths[*column]
        };
        (0..values.len().min(self.widths.len())).filter(is_cut).collect()
    }
}

/// Returns the length of the field at the start of `text`, or None if the text ends within it.
fn padded_length(text: &str, width: usize) -> Option<usize> {
    let is_in_number = |c: char| c.is_ascii_digit() || matches!(c, '-' | ':' | '.');
    let number_length = text.find(|c| !is_in_number(c)).unwrap_or(text.len());
    if number_length > width {
        return Some(number_length);
    }
    // Decoding has put U+FFFD in place of each byte that is not UTF-8, and in place of the one to
    // three bytes that a cut leaves of a character.
    let mut printed_bytes = 0;
    for (at, c) in text.char_indices() {
        printed_bytes += if c == char::REPLACEMENT_CHARACTER { 1 } else { c.len_utf8() };
        let length = at + c.len_utf8();
        let is_cut_character = printed_bytes + 2 >= width && text[..length].ends_with("\u{fffd}+");
        if printed_bytes >= width || is_cut_character {
            return Some(length);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_split_by_bytes_as_far_as_it_lines_up() {
        let columns = FixedColumns::new("JobID  JobName  Elapsed ", "----- -------- -------- ");
        let columns = columns.unwrap();
        for (case, line, expected, cut) in [
            (
                "spaces in a name",
                "1          a b 00:00:01 ",
                &["1", "a b", "00:00:01"][..],
                &[][..],
            ),
            ("wide characters", "1       学習 00:00:01 ", &["1", "学習", "00:00:01"], &[]),
            ("Latin-1", "1         caf\u{fffd}          ", &["1", "caf\u{fffd}", ""], &[]),
            ("a cut name", "1     a long + 00:00:01 ", &["1", "a long +", "00:00:01"], &[1]),
            ("a cut character", "1     ab学\u{fffd}+          ", &["1", "ab学\u{fffd}+", ""], &[1]),
            ("a name with a plus", "1          c++ 00:00:01 ", &["1", "c++", "00:00:01"], &[]),
            ("a long duration", "1            a 10-00:00:00 ", &["1", "a", "10-00:00:00"], &[]),
            ("a line that ends early", "1            a 00:0", &["1", "a"], &[]),
            ("a shifted line", "1              abc 00:00:01 ", &["1", ""], &[]),
        ] {
            let values = columns.split(line);
            assert_eq!(values, expected, "{case}");
            assert_eq!(columns.cut_columns(&values), cut, "{case}");
        }
    }
}
