//! Compose's `${NAME:-default}` notation, which YAML values and `.env` files share.

use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};

pub const MAX_VALUE_BYTES: usize = 1 << 20;
const MAX_NESTING: usize = 32;

pub type EnvironmentVariables = BTreeMap<String, String>;
pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Variables come in layers: the process, its `.env`, an include's `.env`. An outer layer wins.
pub struct Variables {
    pub outer: Option<Rc<Variables>>,
    pub values: EnvironmentVariables,
}

impl Variables {
    pub fn get(&self, name: &str) -> Option<String> {
        let outer = self.outer.as_ref().and_then(|outer| outer.get(name));
        outer.or_else(|| self.values.get(name).cloned())
    }
}

/// Splits the text into the variable name at its start, and the rest.
pub fn split_name(text: &str) -> Option<(&str, &str)> {
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len());
    (end > 0 && !text.starts_with(|c: char| c.is_ascii_digit())).then(|| text.split_at(end))
}

/// Splits at the bracket that closes a bracket which was opened just before the text.
pub fn split_closed(text: &str, [open, close]: [char; 2]) -> Option<(&str, &str)> {
    let mut depth = 1;
    let (at, _) = text.char_indices().find(|(_, c)| {
        depth += i32::from(*c == open) - i32::from(*c == close);
        depth == 0
    })?;
    Some((&text[..at], &text[at + 1..]))
}

/// Expands the variables in `text`. Those with neither a value nor a default are added to `unset`.
pub fn interpolate(text: &str, lookup: Lookup, unset: &mut Vec<String>) -> Result<String> {
    expand(text, lookup, unset, 0)
}

fn expand(mut rest: &str, lookup: Lookup, unset: &mut Vec<String>, depth: usize) -> Result<String> {
    const MALFORMED: &str = "a `${` is not of the form ${NAME} or ${NAME:-default}: \
        write $$ for a literal $";
    ensure!(depth <= MAX_NESTING, "defaults nest more than {MAX_NESTING} deep");
    let mut expanded = String::new();
    while let Some((before, after)) = rest.split_once('$') {
        expanded += before;
        let (name, operation);
        if let Some(inside) = after.strip_prefix('{') {
            let parts = split_closed(inside, ['{', '}'])
                .and_then(|(inside, rest)| Some((split_name(inside)?, rest)));
            let Some(parts) = parts else { bail!(MALFORMED) };
            ((name, operation), rest) = parts;
        } else if let Some(parts) = split_name(after) {
            (name, rest) = parts;
            operation = "";
        } else {
            expanded.push('$');
            rest = after.strip_prefix('$').unwrap_or(after);
            continue;
        }
        // With a colon, as in `${NAME:-default}`, an empty value counts as unset.
        let value = lookup(name).filter(|value| !(value.is_empty() && operation.starts_with(':')));
        let operator_and_text =
            operation.strip_prefix(':').unwrap_or(operation).split_at_checked(1);
        match (operator_and_text, value) {
            (None, None) if operation.is_empty() => unset.push(name.to_owned()),
            (None, Some(value)) if operation.is_empty() => expanded += &value,
            (Some(("-" | "?", _)), Some(value)) => expanded += &value,
            (Some(("-", alternative)), None) | (Some(("+", alternative)), Some(_)) => {
                expanded += &expand(alternative, lookup, unset, depth + 1)?;
            }
            (Some(("+", _)), None) => {}
            (Some(("?", reason)), None) => {
                let reason = if reason.is_empty() { String::new() } else { format!(" ({reason})") };
                bail!(
                    "the variable {name} needs a value{reason}: \
                     set it in the environment or in .env"
                )
            }
            _ => bail!(MALFORMED),
        }
        ensure!(expanded.len() <= MAX_VALUE_BYTES, "its variables make a value larger than 1 MiB");
    }
    Ok(expanded + rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(text: &str) -> Result<String> {
        let set =
            EnvironmentVariables::from([("A".into(), "a".into()), ("E".into(), String::new())]);
        interpolate(text, &|name| set.get(name).cloned(), &mut Vec::new())
    }

    #[test]
    fn only_the_forms_with_a_colon_take_empty_for_unset() {
        for (text, expected) in [
            ("$A ${A}b $A_B.", "a ab ."),
            ("${A:-x} ${E:-x} ${U:-x}", "a x x"),
            ("${A-x} ${E-x} ${U-x}", "a  x"),
            ("${A:+x} ${E:+x} ${U:+x}", "x  "),
            ("${A+x} ${E+x} ${U+x}", "x x "),
            ("${A:?x}${E?x}", "a"),
            ("${U:-${E:-${A}}}} ${U:-{é}}", "a} {é}"),
            ("$$A $${A} $ $1 $", "$A ${A} $ $1 $"),
        ] {
            assert_eq!(expanded(text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn a_missing_value_and_a_broken_form_are_errors() {
        let deep = format!("{}{}", "${U:-".repeat(40), "}".repeat(40));
        for (text, cause) in [
            ("${E:?not $A}", "E needs a value (not $A)"),
            ("${U?}", "U needs a value:"),
            ("${A", "write $$"),
            ("${}", "write $$"),
            ("${A:}", "write $$"),
            ("${Aé}", "write $$"),
            ("${A/x/y}", "write $$"),
            (&deep, "32 deep"),
        ] {
            assert!(expanded(text).unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
