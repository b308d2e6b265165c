//! The syntax of slurm.conf and gres.conf: pairs, comments, continued lines and `include`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::config;

const MAX_BYTES: u64 = 64 << 20;
const MAX_INCLUDE_DEPTH: u32 = 8;

/// The pairs of one line, with keys in lower case.
pub(super) type ConfLine = BTreeMap<String, String>;

pub(super) fn get<'a>(line: &'a ConfLine, key: &str) -> Option<&'a str> {
    line.get(key).map(String::as_str)
}

/// True for a line that sets one key and no other.
pub(super) fn sets_only(line: &str, key: &str) -> bool {
    let text = line.split('#').next().unwrap_or_default().trim();
    !text.ends_with('\\') && parse_pairs(text).into_keys().eq([key.to_lowercase()])
}

/// A config file, together with the files that it includes.
pub(super) struct ConfFile {
    pub lines: Vec<ConfLine>,
    pub paths: Vec<PathBuf>,
    alter: fn(&str) -> String,
    default_cluster: Option<String>,
}

impl ConfFile {
    /// Each file's text is passed through `alter` before it is parsed. `default_cluster` replaces
    /// `%c` in an `include` if no earlier line names the cluster.
    pub fn load(
        path: &Path,
        alter: fn(&str) -> String,
        default_cluster: Option<String>,
    ) -> Result<Self> {
        let mut file = Self { lines: Vec::new(), paths: Vec::new(), alter, default_cluster };
        file.read(path, 0)?;
        Ok(file)
    }

    fn read(&mut self, path: &Path, depth: u32) -> Result<()> {
        ensure!(
            depth <= MAX_INCLUDE_DEPTH,
            "{} includes itself: remove the Include line that leads back to it",
            path.display()
        );
        let text = config::read_text(path, MAX_BYTES)
            .with_context(|| format!("cannot read {}", path.display()))?;
        self.paths.push(path.to_owned());
        let mut joined = String::new();
        for line in (self.alter)(&text).lines() {
            let line = without_comment(line).trim_end();
            if let Some(continued) = line.strip_suffix('\\') {
                joined.push_str(continued);
                continue;
            }
            joined.push_str(line);
            match joined.split_whitespace().collect::<Vec<&str>>()[..] {
                [word, file] if word.eq_ignore_ascii_case("include") => {
                    let file = file.replace("%c", &self.cluster().unwrap_or_default());
                    self.read(&path.with_file_name("").join(file), depth + 1)?;
                }
                _ => self.lines.push(parse_pairs(&joined)),
            }
            joined.clear();
        }
        Ok(())
    }

    fn cluster(&self) -> Option<String> {
        let named = self.lines.iter().find_map(|line| get(line, "clustername"));
        named.map(str::to_lowercase).or_else(|| self.default_cluster.clone())
    }
}

/// A `#` starts a comment, unless a backslash comes before it.
fn without_comment(line: &str) -> &str {
    let mut prefixes = line.match_indices('#').map(|(position, _)| &line[..position]);
    prefixes.find(|prefix| !prefix.ends_with('\\')).unwrap_or(line)
}

/// Parses `Key=value Key = "two words"`.
fn parse_pairs(mut rest: &str) -> ConfLine {
    let mut line = ConfLine::new();
    while let Some((key, after)) = rest.split_once('=') {
        let after = after.trim_start();
        let split = match after.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"'),
            None => after.split_once(char::is_whitespace),
        };
        let (value, after) = split.unwrap_or((after, ""));
        line.insert(key.trim().to_ascii_lowercase(), value.to_owned());
        rest = after;
    }
    line
}
