//! Turns a container's command into the programs that it runs. Nothing is run.

use std::collections::VecDeque;

use anyhow::{Result, bail, ensure};

use super::variables::{self, Environment, MAX_VALUE_BYTES, split_closed, split_name};

/// Stands for text that only the running container knows, such as that of `$(nproc)`.
pub const UNKNOWN: char = '\u{ffff}';
const MAX_SHELLS: usize = 8;
/// Words that only lead up to a program.
const LEADERS: [&str; 16] = [
    "exec", "env", "nohup", "time", "command", "if", "then", "elif", "else", "while", "until",
    "do", "{", "!", "tini", "--",
];

/// Splits a `command` string as Compose does. Unlike a shell it knows no comments, keeps an escaped
/// line end, and stops at an operator such as `&&`; then the flag is true.
pub fn split(text: &str) -> Result<(Vec<String>, bool)> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        match (c, quote) {
            ('\\', None | Some('"')) => word.get_or_insert_default().extend(chars.next()),
            (_, Some(open)) if c == open => quote = None,
            ('"' | '\'', None) => (quote, _) = (Some(c), word.get_or_insert_default()),
            (' ' | '\t' | '\r' | '\n', None) => words.extend(word.take()),
            (';' | '&' | '|' | '<' | '>', None) => {
                words.extend(word.filter(|word| c != '>' || word.parse::<u8>().is_err()));
                return Ok((words, true));
            }
            _ => word.get_or_insert_default().push(c),
        }
    }
    ensure!(quote.is_none(), "a quote in its command is never closed");
    words.extend(word);
    Ok((words, false))
}

pub struct Program {
    pub words: Vec<String>,
    pub environment: Environment,
}

pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub fn is_shell(word: &str) -> bool {
    matches!(base_name(word), "sh" | "bash" | "dash" | "ash" | "zsh")
}

/// The programs that `is_wanted` picks, from within `sh -c` too. With `is_open`, a variable that
/// is not in the environment is unknown, since the image may set it.
pub fn programs(
    words: &[String],
    environment: &Environment,
    is_open: bool,
    is_wanted: fn(&[String]) -> bool,
) -> Result<Vec<Program>> {
    let mut shell = Shell { is_open, is_wanted, ..Shell::with(environment.clone()) };
    shell.run(words.to_vec())?;
    Ok(shell.found)
}

struct Shell {
    exported: Environment,
    local: Environment,
    /// `$0` and on.
    arguments: Vec<String>,
    exports_all: bool,
    is_open: bool,
    is_wanted: fn(&[String]) -> bool,
    depth: usize,
    expanded_bytes: usize,
    found: Vec<Program>,
}

fn assignment(word: &str) -> Option<(String, String)> {
    let (name, rest) = split_name(word)?;
    Some((name.to_owned(), rest.strip_prefix('=')?.to_owned()))
}

/// The words from the script on, if this is `sh -c SCRIPT`, perhaps behind a wrapper.
fn script_of(words: &[String]) -> Option<&[String]> {
    let (mut rest, mut has_script) =
        (&words[words.iter().position(|word| is_shell(word))? + 1..], false);
    while let Some(option) = rest.first().filter(|word| word.starts_with(['-', '+'])) {
        let is_short = !option.starts_with("--");
        has_script |= is_short && option.contains('c');
        rest = rest.get(1 + usize::from(is_short && option.contains('o'))..)?;
    }
    (has_script && !rest.is_empty()).then_some(rest)
}

impl Shell {
    fn with(exported: Environment) -> Self {
        Self {
            exported,
            local: Environment::new(),
            arguments: Vec::new(),
            exports_all: false,
            is_open: false,
            is_wanted: |_| false,
            depth: 0,
            expanded_bytes: 0,
            found: Vec::new(),
        }
    }

    fn get(&self, name: &str) -> Option<String> {
        self.exported.get(name).or(self.local.get(name)).cloned()
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.expanded_bytes += bytes;
        ensure!(
            self.expanded_bytes <= MAX_VALUE_BYTES,
            "its variables make the command larger than 1 MiB"
        );
        Ok(())
    }

    /// Takes one simple command, whose words are expanded.
    fn run(&mut self, mut words: Vec<String>) -> Result<()> {
        let leads =
            |word: &&String| LEADERS.contains(&base_name(word)) || assignment(word).is_some();
        let start = words.iter().take_while(leads).count();
        let assigned: Environment =
            words.drain(..start).filter_map(|word| assignment(&word)).collect();
        match words.first().map(|word| base_name(word)) {
            None => {
                for (name, value) in assigned {
                    let is_exported = self.exports_all || self.exported.contains_key(&name);
                    if is_exported { &mut self.exported } else { &mut self.local }
                        .insert(name, value);
                }
            }
            Some("export") => {
                for word in &words[1..] {
                    self.exported
                        .extend(assignment(word).or_else(|| Some((word.clone(), self.get(word)?))));
                }
            }
            Some("unset") => {
                for name in &words[1..] {
                    self.exported.remove(name);
                    self.local.remove(name);
                }
            }
            Some("set") => {
                self.exports_all |= words.get(1).is_some_and(|word| {
                    word.starts_with('-') && word.contains('a') && !word.starts_with("--")
                });
            }
            Some("." | "source") => self.is_open = true,
            Some("echo" | "printf" | "pgrep" | "pkill" | "grep" | "which") => {}
            _ if script_of(&words).is_none() && !(self.is_wanted)(&words) => {}
            _ => {
                let mut environment = self.exported.clone();
                environment.extend(assigned);
                self.spend(environment.iter().map(|(name, value)| name.len() + value.len()).sum())?;
                let Some([script, arguments @ ..]) = script_of(&words) else {
                    self.found.push(Program { words, environment });
                    return Ok(());
                };
                ensure!(self.depth < MAX_SHELLS, "its shells nest more than {MAX_SHELLS} deep");
                let mut inner = Self {
                    arguments: arguments.to_vec(),
                    is_open: self.is_open,
                    is_wanted: self.is_wanted,
                    depth: self.depth + 1,
                    expanded_bytes: self.expanded_bytes,
                    ..Self::with(environment)
                };
                inner.script(script)?;
                self.expanded_bytes = inner.expanded_bytes;
                self.found.append(&mut inner.found);
            }
        }
        Ok(())
    }

    fn script(&mut self, mut rest: &str) -> Result<()> {
        let (mut line, mut is_quoted) = (Line::default(), false);
        while let Some(c) = take(&mut rest) {
            match (c, is_quoted) {
                ('\\', _) => match take(&mut rest) {
                    Some('\n') | None => {}
                    Some(c) if is_quoted && !"$`\"\\".contains(c) => line.word().extend(['\\', c]),
                    Some(c) => line.word().push(c),
                },
                ('"', _) => (is_quoted, _) = (!is_quoted, line.word()),
                ('\'', false) | ('`', _) => {
                    let Some((inside, after)) = rest.split_once(c) else { bail!(UNCLOSED) };
                    if c == '`' {
                        line.word().push(UNKNOWN)
                    } else {
                        line.word().push_str(inside)
                    }
                    rest = after;
                }
                ('$', _) if rest.starts_with('@') || rest.starts_with("{@}") => {
                    rest = &rest[if rest.starts_with('@') { 1 } else { 3 }..];
                    self.spend(self.arguments.iter().map(|word| word.len() + 1).sum())?;
                    line.words.extend(self.arguments.iter().skip(1).cloned());
                }
                ('$', _) => {
                    let value = self.expand(&mut rest)?;
                    self.spend(value.len())?;
                    let is_whole = is_quoted || line.is_assigning();
                    for c in value.chars() {
                        if c.is_whitespace() && !is_whole {
                            line.end_word()
                        } else {
                            line.word().push(c)
                        }
                    }
                }
                (_, true) => line.word().push(c),
                ('#', _) if line.word.is_none() => {
                    rest = &rest[rest.find('\n').unwrap_or(rest.len())..]
                }
                (' ' | '\t' | '\r', _) => line.end_word(),
                ('&', _) if rest.starts_with('>') => line.end_word(),
                ('<' | '>', _) => {
                    line.word.take_if(|word| word.parse::<u8>().is_ok());
                    line.end_word();
                    let after = rest.trim_start_matches(['<', '>', '&', '|', '-']);
                    let is_document = c == '<' && rest.starts_with('<') && !rest.starts_with("<<");
                    (line.redirect, rest) = (Some(is_document), after);
                }
                ('\n' | ';' | '&' | '|' | '(' | ')', _) => {
                    line.end_word();
                    self.run(std::mem::take(&mut line.words))?;
                    while let Some(end) = line.documents.pop_front_if(|_| c == '\n') {
                        let mut lines = rest.split_inclusive('\n');
                        let body: usize = lines
                            .by_ref()
                            .take_while(|text| text.trim() != end)
                            .map(str::len)
                            .sum();
                        rest = rest[body..].split_once('\n').map_or("", |(_, after)| after);
                    }
                }
                _ => line.word().push(c),
            }
        }
        ensure!(!is_quoted, UNCLOSED);
        line.end_word();
        self.run(line.words)
    }

    /// Takes what follows a `$`, and gives its value.
    fn expand(&self, rest: &mut &str) -> Result<String> {
        let unknown = || UNKNOWN.to_string();
        let (reference, after) = match rest.split_at_checked(1) {
            Some(("(", inside)) => {
                let Some((_, after)) = split_closed(inside, ['(', ')']) else { bail!(UNCLOSED) };
                *rest = after;
                return Ok(unknown());
            }
            Some(("{", inside)) => {
                let Some(parts) = split_closed(inside, ['{', '}']) else { bail!(UNCLOSED) };
                parts
            }
            Some(parts) if "0123456789!?#$*".contains(parts.0) => parts,
            _ => match split_name(rest) {
                Some(parts) => parts,
                None => return Ok("$".to_owned()),
            },
        };
        *rest = after;
        if let Ok(position) = reference.parse::<usize>() {
            return Ok(self.arguments.get(position).cloned().unwrap_or_default());
        }
        let mut unset = Vec::new();
        let value = variables::interpolate(
            &format!("${{{reference}}}"),
            &|name| self.get(name),
            &mut unset,
        );
        Ok(value.ok().filter(|_| unset.is_empty() || !self.is_open).unwrap_or_else(unknown))
    }
}

const UNCLOSED: &str = "a quote or a bracket in its shell script is never closed";

fn take(rest: &mut &str) -> Option<char> {
    let c = rest.chars().next()?;
    *rest = &rest[c.len_utf8()..];
    Some(c)
}

/// The simple command that is being read.
#[derive(Default)]
struct Line {
    words: Vec<String>,
    word: Option<String>,
    /// The next word is where input or output goes; if true, it ends a here-document.
    redirect: Option<bool>,
    documents: VecDeque<String>,
}

impl Line {
    fn word(&mut self) -> &mut String {
        self.word.get_or_insert_default()
    }

    fn is_assigning(&self) -> bool {
        self.word.as_deref().and_then(split_name).is_some_and(|(_, rest)| rest.starts_with('='))
    }

    fn end_word(&mut self) {
        let Some(word) = self.word.take() else { return };
        match self.redirect.take() {
            Some(true) => self.documents.push_back(word),
            Some(false) => {}
            None => self.words.push(word),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_string_is_split_as_compose_splits_it() {
        for (text, words, is_cut) in [
            ("a  'b c'd \"e\\\"\" '' f\\ g", &["a", "b cd", "e\"", "", "f g"][..], false),
            ("a # b\nc \\\nd", &["a", "#", "b", "c", "\nd"], false),
            ("a 'b;c' && d", &["a", "b;c"], true),
            ("a 2>log", &["a"], true),
        ] {
            let split = split(text).unwrap();
            assert_eq!(
                (split.0, split.1),
                (words.iter().map(|word| word.to_string()).collect(), is_cut)
            );
        }
        assert!(split("a 'b").is_err());
    }

    #[test]
    fn a_script_gives_its_program_with_what_it_would_see() {
        for (script, words, x) in [
            ("# run old\necho run; run a \\\n b # c", "run|a|b", None),
            ("run $TWO \"$TWO\" '$TWO' $NONE ${NONE:-d}", "run|1|2|1 2|$TWO|d", None),
            ("sleep 1 && X=$TWO exec run >log 2>&1 a | tee", "run|a", Some("1 2")),
            ("X=1; run $X", "run|1", None),
            ("X=1; export X; run", "run", Some("1")),
            ("set -ea\nX=1\nrun", "run", Some("1")),
            ("export X=1; X=2; if true; then run & fi", "run", Some("2")),
            ("X=1 true; export Y=2; unset Y; run $X$Y", "run", None),
            ("cat <<'END' >f\nrun it's\nEND\nrun a", "run|a", None),
            ("env X=3 bash -eo pipefail -c 'run $X $1 $@' sh a b", "run|3|a|a|b", Some("3")),
            ("run $(nproc; (run)) `id`", "run|\u{ffff}|\u{ffff}", None),
        ] {
            let command = ["/bin/sh", "-ec", script].map(str::to_owned);
            let environment = [("TWO".to_owned(), "1 2".to_owned())].into();
            let found = programs(&command, &environment, false, |words| words[0] == "run").unwrap();
            let found: Vec<(String, Option<&str>)> = found
                .iter()
                .map(|program| {
                    (program.words.join("|"), program.environment.get("X").map(String::as_str))
                })
                .collect();
            assert_eq!(found, [(words.to_owned(), x)], "{script}");
        }
    }
}
