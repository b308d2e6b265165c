//! Reads `.env` and `env_file` files as Compose does.

use anyhow::{Result, anyhow};

use super::files::{ProjectPath, ProjectReader};
use super::variables::{EnvironmentVariables, Variables};

/// Adds the file's variables to `found`. When a value refers to a variable, `outer` wins.
pub fn read(
    text: &str,
    file: &ProjectPath,
    outer: &Variables,
    found: &mut EnvironmentVariables,
    reader: &mut ProjectReader,
) -> Result<()> {
    let text = text.replace("\r\n", "\n");
    let mut rest = text.as_str();
    let mut line_number = 1;
    // The line ends before this offset are already counted in `line_number`.
    let mut counted = 0;
    while !rest.trim_start().is_empty() {
        let statement = rest.trim_start();
        let start = text.len() - statement.len();
        line_number += text[counted..start].matches('\n').count();
        counted = start;
        let locate = |message: &str| format!("{file}, line {line_number}: {message}");
        let line;
        (line, rest) = statement.split_at(statement.find('\n').unwrap_or(statement.len()));
        if line.starts_with('#') {
            continue;
        }
        let exported = line.strip_prefix("export").filter(|rest| rest.starts_with([' ', '\t']));
        let line = exported.unwrap_or(line);
        let (name, value) =
            line.split_once(['=', ':']).map_or((line, None), |(name, value)| (name, Some(value)));
        let name = name.trim();
        if !name.chars().all(|c| c.is_alphanumeric() || "_.-[]".contains(c)) {
            return Err(anyhow!(locate(
                "this is not a variable: write NAME=VALUE, or begin a comment with #"
            )));
        }
        let Some(value) = value.map(str::trim_start) else {
            if let Some(value) = outer.get(name) {
                found.insert(name.to_owned(), value);
            }
            continue;
        };
        let template = match value.chars().next() {
            // A quoted value may span several lines, and another variable may follow it.
            Some(quote @ ('"' | '\'')) => {
                let opening_quote = text.len() - rest.len() - value.len();
                let mut chars = text[opening_quote + 1..].chars();
                let inside = unquote(&mut chars, quote);
                rest = chars.as_str();
                inside.ok_or_else(|| anyhow!(locate("a quote is never closed")))?
            }
            _ => value.split(" #").next().unwrap_or_default().trim_end().to_owned(),
        };
        let lookup = |name: &str| outer.get(name).or_else(|| found.get(name).cloned());
        let value = reader.interpolate(&template, &lookup, &locate)?;
        reader.count_bytes(value.len()).map_err(|error| anyhow!(locate(&error.to_string())))?;
        found.insert(name.to_owned(), value);
    }
    Ok(())
}

/// Reads up to the closing quote. A `$` that stands for itself comes out as `$$`.
fn unquote(mut chars: impl Iterator<Item = char>, quote: char) -> Option<String> {
    let mut text = String::new();
    loop {
        match (chars.next()?, quote) {
            (c, _) if c == quote => return Some(text),
            ('$', '\'') => text += "$$",
            ('\\', _) => match (chars.next()?, quote) {
                (c, _) if c == quote => text.push(c),
                ('$', '"') => text += "$$",
                ('$', _) => text += "\\$$",
                ('n', '"') => text.push('\n'),
                ('r', '"') => text.push('\r'),
                ('t', '"') => text.push('\t'),
                ('\\', '"') => text.push('\\'),
                (c, _) => text.extend(['\\', c]),
            },
            (c, _) => text.push(c),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(text: &str) -> Result<Option<String>> {
        let outer = Variables { outer: None, values: [("O".into(), "outer".into())].into() };
        let mut found = EnvironmentVariables::new();
        read(text, &ProjectPath::at(".env"), &outer, &mut found, &mut ProjectReader::default())?;
        Ok(found.remove("X"))
    }

    #[test]
    fn values_read_as_in_compose() {
        for (text, expected) in [
            ("X=two words # comment", Some("two words")),
            ("X=a#b", Some("a#b")),
            (" export  X = 1\r\n", Some("1")),
            ("X: 1", Some("1")),
            ("A='1' X=2", Some("2")),
            ("X=1\nX=", Some("")),
            ("#X=1\nX", None),
            ("A=1\nO=2\nX=${A}-$O-${U:-d}", Some("1-outer-d")),
            (r#"X="a\n$O \$O \" #" # comment"#, Some("a\nouter $O \" #")),
            (r"X='a\'b $O\n'", Some(r"a'b $O\n")),
            ("A='1\r\nX=2'\r\nX=\"$A\"", Some("1\nX=2")),
        ] {
            assert_eq!(value(text).unwrap().as_deref(), expected, "{text}");
        }
    }

    #[test]
    fn an_error_gives_the_line_and_not_its_text() {
        for text in ["A=1\nhunter2 hunter2", "A=1\nX='hunter2\n", "A=1\nX=${hunter2"] {
            let error = value(text).unwrap_err().to_string();
            assert!(error.starts_with(".env, line 2: ") && !error.contains("hunter2"), "{error}");
        }
    }
}
