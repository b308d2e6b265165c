//! Turns a container's command into the programs that it runs. Nothing is run.

use anyhow::{Result, bail, ensure};

use super::variables::{self, EnvironmentVariables, MAX_VALUE_BYTES, split_closed, split_name};

/// This character stands for text that only the running container knows, such as `$(nproc)`.
pub const UNKNOWN: char = '\u{ffff}';
const MAX_SHELLS: usize = 8;
/// These words may come before a program's name, and are skipped.
const PREFIX_WORDS: [&str; 16] = [
    "exec", "env", "nohup", "time", "command", "if", "then", "elif", "else", "while", "until",
    "do", "{", "!", "tini", "--",
];

pub struct SplitCommand {
    pub words: Vec<String>,
    /// True if an operator such as `&&` was found. Compose drops it and all that follows.
    pub is_cut: bool,
}

/// Splits a `command` string as Compose does. Unlike a shell, Compose has no comments, keeps an
/// escaped line end, and stops at the first operator.
pub fn split(text: &str) -> Result<SplitCommand> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut quote = None;
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        match (c, quote) {
            ('\\', None | Some('"')) => word.get_or_insert_default().extend(chars.next()),
            (_, Some(open)) if c == open => quote = None,
            ('"' | '\'', None) => {
                quote = Some(c);
                // Even empty quotes make a word.
                word.get_or_insert_default();
            }
            (' ' | '\t' | '\r' | '\n', None) => words.extend(word.take()),
            (';' | '&' | '|' | '<' | '>', None) => {
                // The 2 in `2>log` is a file descriptor, and not a word.
                words.extend(word.filter(|word| c != '>' || word.parse::<u8>().is_err()));
                return Ok(SplitCommand { words, is_cut: true });
            }
            _ => word.get_or_insert_default().push(c),
        }
    }
    ensure!(quote.is_none(), "a quote in its command is never closed");
    words.extend(word);
    Ok(SplitCommand { words, is_cut: false })
}

pub struct Program {
    pub words: Vec<String>,
    pub environment: EnvironmentVariables,
}

pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub fn is_shell(word: &str) -> bool {
    matches!(base_name(word), "sh" | "bash" | "dash" | "ash" | "zsh")
}

/// How a script reads a variable that is not in the known environment.
#[derive(Clone, Copy, PartialEq)]
pub enum UnsetVariable {
    Empty,
    /// The image or a sourced file may set it.
    Unknown,
}

/// Gives the programs that `is_wanted` accepts, including those inside `sh -c`.
pub fn programs(
    words: &[String],
    environment: &EnvironmentVariables,
    unset_variable: UnsetVariable,
    is_wanted: fn(&[String]) -> bool,
) -> Result<Vec<Program>> {
    let mut shell = Shell { unset_variable, is_wanted, ..Shell::with(environment.clone()) };
    shell.run(words.to_vec())?;
    Ok(shell.found)
}

struct Shell {
    exported: EnvironmentVariables,
    local: EnvironmentVariables,
    /// The positional parameters, starting with `$0`.
    arguments: Vec<String>,
    exports_all: bool,
    unset_variable: UnsetVariable,
    is_wanted: fn(&[String]) -> bool,
    depth: usize,
    expanded_bytes: usize,
    found: Vec<Program>,
}

fn assignment(word: &str) -> Option<(String, String)> {
    let (name, rest) = split_name(word)?;
    Some((name.to_owned(), rest.strip_prefix('=')?.to_owned()))
}

/// Gives the script and its arguments, if the words are `sh -c SCRIPT`, perhaps behind a wrapper.
fn script_of(words: &[String]) -> Option<&[String]> {
    let shell = words.iter().position(|word| is_shell(word))?;
    let mut rest = &words[shell + 1..];
    let mut has_script = false;
    while let Some(option) = rest.first().filter(|word| word.starts_with(['-', '+'])) {
        let is_short = !option.starts_with("--");
        has_script |= is_short && option.contains('c');
        // An option such as `-o pipefail` takes the next word as its value.
        let has_value = is_short && option.contains('o');
        rest = rest.get(if has_value { 2 } else { 1 }..)?;
    }
    (has_script && !rest.is_empty()).then_some(rest)
}

impl Shell {
    fn with(exported: EnvironmentVariables) -> Self {
        Self {
            exported,
            local: EnvironmentVariables::new(),
            arguments: Vec::new(),
            exports_all: false,
            unset_variable: UnsetVariable::Empty,
            is_wanted: |_| false,
            depth: 0,
            expanded_bytes: 0,
            found: Vec::new(),
        }
    }

    fn get(&self, name: &str) -> Option<String> {
        self.exported.get(name).or(self.local.get(name)).cloned()
    }

    fn count_expansion(&mut self, bytes: usize) -> Result<()> {
        self.expanded_bytes += bytes;
        ensure!(
            self.expanded_bytes <= MAX_VALUE_BYTES,
            "its variables make the command larger than 1 MiB"
        );
        Ok(())
    }

    /// Interprets one simple command, whose words are already expanded.
    fn run(&mut self, mut words: Vec<String>) -> Result<()> {
        let is_prefix =
            |word: &&String| PREFIX_WORDS.contains(&base_name(word)) || assignment(word).is_some();
        let start = words.iter().take_while(is_prefix).count();
        let assigned: EnvironmentVariables =
            words.drain(..start).filter_map(|word| assignment(&word)).collect();
        match words.first().map(|word| base_name(word)) {
            None => {
                for (name, value) in assigned {
                    let is_exported = self.exports_all || self.exported.contains_key(&name);
                    if is_exported {
                        self.exported.insert(name, value);
                    } else {
                        self.local.insert(name, value);
                    }
                }
            }
            Some("export") => {
                for word in &words[1..] {
                    if let Some((name, value)) = assignment(word) {
                        self.exported.insert(name, value);
                    } else if let Some(value) = self.get(word) {
                        self.exported.insert(word.clone(), value);
                    }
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
            Some("." | "source") => self.unset_variable = UnsetVariable::Unknown,
            // These commands may name a server without starting it.
            Some("echo" | "printf" | "pgrep" | "pkill" | "grep" | "which") => {}
            _ if script_of(&words).is_none() && !(self.is_wanted)(&words) => {}
            _ => self.start_program(words, assigned)?,
        }
        Ok(())
    }

    /// Records a wanted program, or reads the script of an inner shell.
    fn start_program(&mut self, words: Vec<String>, assigned: EnvironmentVariables) -> Result<()> {
        let mut environment = self.exported.clone();
        environment.extend(assigned);
        self.count_expansion(
            environment.iter().map(|(name, value)| name.len() + value.len()).sum(),
        )?;
        let Some([script, arguments @ ..]) = script_of(&words) else {
            self.found.push(Program { words, environment });
            return Ok(());
        };
        ensure!(self.depth < MAX_SHELLS, "its shells nest more than {MAX_SHELLS} deep");
        let mut inner = Self {
            arguments: arguments.to_vec(),
            unset_variable: self.unset_variable,
            is_wanted: self.is_wanted,
            depth: self.depth + 1,
            expanded_bytes: self.expanded_bytes,
            ..Self::with(environment)
        };
        inner.script(script)?;
        self.expanded_bytes = inner.expanded_bytes;
        self.found.append(&mut inner.found);
        Ok(())
    }

    fn script(&mut self, mut rest: &str) -> Result<()> {
        let mut line = SimpleCommand::default();
        let mut is_quoted = false;
        while let Some(c) = take(&mut rest) {
            match (c, is_quoted) {
                ('\\', _) => match take(&mut rest) {
                    Some('\n') | None => {}
                    Some(c) if is_quoted && !"$`\"\\".contains(c) => line.word().extend(['\\', c]),
                    Some(c) => line.word().push(c),
                },
                ('"', _) => {
                    is_quoted = !is_quoted;
                    // Even empty quotes make a word.
                    line.word();
                }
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
                    self.count_expansion(self.arguments.iter().map(|word| word.len() + 1).sum())?;
                    line.words.extend(self.arguments.iter().skip(1).cloned());
                }
                ('$', _) => {
                    let value = self.expand(&mut rest)?;
                    self.count_expansion(value.len())?;
                    let is_one_word = is_quoted || line.is_assigning();
                    for c in value.chars() {
                        if c.is_whitespace() && !is_one_word {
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
                    // The 2 in `2>log` is a file descriptor, and not a word.
                    line.word.take_if(|word| word.parse::<u8>().is_ok());
                    line.end_word();
                    let is_document = c == '<' && rest.starts_with('<') && !rest.starts_with("<<");
                    line.redirect =
                        Some(if is_document { Redirect::HereDocument } else { Redirect::File });
                    rest = rest.trim_start_matches(['<', '>', '&', '|', '-']);
                }
                ('\n' | ';' | '&' | '|' | '(' | ')', _) => {
                    line.end_word();
                    self.run(std::mem::take(&mut line.words))?;
                    if c == '\n' {
                        for end_marker in line.here_documents.drain(..) {
                            rest = skip_here_document(rest, &end_marker);
                        }
                    }
                }
                _ => line.word().push(c),
            }
        }
        ensure!(!is_quoted, UNCLOSED);
        line.end_word();
        self.run(line.words)
    }

    /// Consumes the reference that follows a `$`, and gives its value.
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
            Some((special, after)) if "0123456789!?#$*".contains(special) => (special, after),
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
        if !unset.is_empty() && self.unset_variable == UnsetVariable::Unknown {
            return Ok(unknown());
        }
        // Forms that only a shell knows, such as `${NAME%.txt}`, are unknown too.
        Ok(value.unwrap_or_else(|_| unknown()))
    }
}

const UNCLOSED: &str = "a quote or a bracket in its shell script is never closed";

fn take(rest: &mut &str) -> Option<char> {
    let c = rest.chars().next()?;
    *rest = &rest[c.len_utf8()..];
    Some(c)
}

/// What the word after a `<` or `>` is.
enum Redirect {
    File,
    /// The word is the end marker of a here-document.
    HereDocument,
}

/// Gives the text after the line that ends a here-document.
fn skip_here_document<'a>(text: &'a str, end_marker: &str) -> &'a str {
    let body = text.split_inclusive('\n').take_while(|line| line.trim() != end_marker);
    let body_bytes: usize = body.map(str::len).sum();
    text[body_bytes..].split_once('\n').map_or("", |(_, after)| after)
}

/// The simple command that is being read.
#[derive(Default)]
struct SimpleCommand {
    words: Vec<String>,
    word: Option<String>,
    redirect: Option<Redirect>,
    /// The end markers of the here-documents that begin on the next line.
    here_documents: Vec<String>,
}

impl SimpleCommand {
    fn word(&mut self) -> &mut String {
        self.word.get_or_insert_default()
    }

    fn is_assigning(&self) -> bool {
        self.word.as_deref().and_then(split_name).is_some_and(|(_, rest)| rest.starts_with('='))
    }

    fn end_word(&mut self) {
        let Some(word) = self.word.take() else { return };
        match self.redirect.take() {
            Some(Redirect::HereDocument) => self.here_documents.push(word),
            Some(Redirect::File) => {}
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
                (split.words, split.is_cut),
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
            let found =
                programs(&command, &environment, UnsetVariable::Empty, |words| words[0] == "run")
                    .unwrap();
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
