//! Runs Slurm's commands, and reads their tables so that no job's name can shift a field.

use std::borrow::Cow;
use std::io::Read;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::call_log;
use crate::config;
use crate::sys::exec::{self, ExecError};

/// Variables with these prefixes would silently filter, redirect or reformat a command's output.
pub(super) const UNSET_VARIABLE_PREFIXES: [&str; 7] =
    ["SCANCEL_", "SQUEUE_", "SINFO_", "SCONTROL_", "SACCT_", "SACCTMGR_", "SLURM_CLUSTERS"];

const CHUNK_BYTES: u64 = 16 << 10;
const MAX_ROW_BYTES: usize = 1 << 20;
/// These make Slurm print times as seconds since 1970, and lists of indices in full.
pub(super) const OUTPUT_VARIABLES: [(&str, &str); 2] =
    [("SLURM_TIME_FORMAT", "%s"), ("SLURM_BITSTR_LEN", "0")];

#[derive(Clone, Debug)]
pub struct SlurmClient {
    bin_dir: PathBuf,
    conf: Option<PathBuf>,
    pub(super) timeout: Duration,
}

/// One line of a table. A field that was not asked for is empty.
pub(super) struct OutputRow<'a> {
    fields: &'a [&'a str],
    values: &'a [&'a str],
}

impl<'a> OutputRow<'a> {
    pub fn get(&self, field: &str) -> &'a str {
        self.fields
            .iter()
            .position(|name| *name == field)
            .and_then(|index| self.values.get(index))
            .copied()
            .unwrap_or_default()
    }
}

impl SlurmClient {
    pub fn new(settings: &config::Slurm, timeout: Duration) -> Self {
        Self {
            bin_dir: settings.bin_dir.clone().unwrap_or_default(),
            conf: settings.conf.clone(),
            timeout,
        }
    }

    /// Runs a command, and returns all of its output.
    pub(super) fn run(&self, program: &'static str, arguments: &[&str]) -> Result<String> {
        let request = SlurmCommand::plain(program, arguments);
        call_log::timed(&request.summary(), || Ok(exec::run(self.command(&request), self.timeout)?))
    }

    pub fn cancel(&self, shown_id: &str) -> Result<()> {
        self.run("scancel", &[shown_id])?;
        Ok(())
    }

    /// Runs a command, and passes its output to `read` as it arrives. If both fail, the command's
    /// error is returned, since it is the cause.
    pub(super) fn send<T>(
        &self,
        request: &SlurmCommand,
        read: impl FnOnce(&SlurmCommand, &mut dyn Read) -> Result<T>,
    ) -> Result<T> {
        call_log::timed(&request.summary(), || {
            let mut output = exec::OutputStream::start(self.command(request), self.timeout)?;
            let answer = read(request, &mut output);
            output.finish().map_err(without_unknown_fields)?;
            answer
        })
    }

    pub(super) fn command(&self, request: &SlurmCommand) -> Command {
        let mut command = Command::new(self.bin_dir.join(request.program));
        for (name, _) in std::env::vars_os() {
            let bytes = name.as_encoded_bytes();
            if UNSET_VARIABLE_PREFIXES.iter().any(|prefix| bytes.starts_with(prefix.as_bytes())) {
                command.env_remove(name);
            }
        }
        command.args(&request.arguments).envs(OUTPUT_VARIABLES);
        if let Some(conf) = &self.conf {
            command.env("SLURM_CONF", conf);
        }
        command
    }
}

/// An older squeue complains about each field that only newer ones have. That is never why it
/// fails, so the complaints are removed from the error.
fn without_unknown_fields(mut error: ExecError) -> ExecError {
    if let ExecError::Failed { message, .. } = &mut error {
        let causes: Vec<&str> = message
            .split("; ")
            .filter(|line| !line.contains("Invalid job format specification"))
            .collect();
        *message = causes.join("; ");
    }
    error
}

/// Returns a random delimiter, which no user can predict and put into a job's name.
pub(super) fn new_token() -> String {
    format!("~{}~", &uuid::Uuid::new_v4().simple().to_string()[..12])
}

/// A command line, and how to read the table that it prints.
pub(super) struct SlurmCommand {
    pub program: &'static str,
    pub arguments: Vec<String>,
    pub token: String,
    fields: &'static [&'static str],
}

impl SlurmCommand {
    pub fn plain(program: &'static str, arguments: &[&str]) -> Self {
        let mut words = Vec::new();
        // With `fed_display`, these would also list the jobs and nodes of a federation's other
        // clusters.
        if matches!(program, "squeue" | "sinfo" | "scontrol" | "sacct") {
            words.push("--local".to_owned());
        }
        words.extend(arguments.iter().map(|word| (*word).to_owned()));
        Self { program, arguments: words, token: String::new(), fields: &[] }
    }

    /// Slurm prints names without escaping them, so each field ends in a random token.
    pub fn table(
        program: &'static str,
        arguments: &[&str],
        fields: &'static [&'static str],
    ) -> Self {
        let mut request = Self::plain(program, &[arguments, &["--noheader"]].concat());
        let token = new_token();
        if program == "sacct" {
            request.arguments.extend([
                format!("--format={}", fields.join(",")),
                "--parsable".into(),
                format!("--delimiter={token}"),
            ]);
        } else {
            let columns: Vec<String> =
                fields.iter().map(|name| format!("{name}:{token}")).collect();
            request.arguments.push(format!("--Format={}", columns.join(",")));
        }
        Self { token, fields, ..request }
    }

    /// Returns the command line in short form, for the log.
    pub fn summary(&self) -> String {
        call_log::summary(self.program, &self.arguments)
    }

    #[cfg(test)]
    pub fn delimited(fields: &'static [&'static str]) -> Self {
        Self { token: "|".to_owned(), ..Self::table("squeue", &[], fields) }
    }

    /// Reads the rows as they come, while the command is still printing.
    pub fn rows<T>(
        &self,
        mut output: impl Read,
        read: impl Fn(&OutputRow) -> Option<T>,
    ) -> Result<Vec<T>> {
        let finder = memchr::memmem::Finder::new(&self.token);
        let fields = self.fields;
        let mut rows = Vec::new();
        let mut bytes = Vec::new();
        while (&mut output).take(CHUNK_BYTES).read_to_end(&mut bytes)? > 0 {
            let field_ends: Vec<usize> = finder.find_iter(&bytes).collect();
            let mut start = 0;
            for row in field_ends.chunks_exact(fields.len()) {
                let mut texts: Vec<Cow<str>> = Vec::with_capacity(row.len());
                for &end in row {
                    texts.push(String::from_utf8_lossy(&bytes[start..end]));
                    start = end + self.token.len();
                }
                let mut values: Vec<&str> = texts.iter().map(Cow::as_ref).collect();
                // A row's first field follows the previous row's newline.
                values[0] = values[0].rsplit('\n').next().unwrap_or_default();
                rows.extend(read(&OutputRow { fields, values: &values }));
            }
            bytes.drain(..start);
            ensure!(bytes.len() < MAX_ROW_BYTES, "the output of {} is not a table", self.program);
        }
        // With -M, a line that names the cluster may come first.
        let is_complete = String::from_utf8_lossy(&bytes)
            .lines()
            .all(|line| line.trim().is_empty() || line.starts_with("CLUSTER: "));
        ensure!(is_complete, "the output of {} ends in the middle of a row", self.program);
        Ok(rows)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_shifts_no_field_and_a_cut_answer_is_refused() {
        let request = SlurmCommand::table("squeue", &[], &["JobID", "Name"]);
        let read = |output: &str| {
            request.rows(output.replace('~', &request.token).as_bytes(), |row| {
                Some([row.get("JobID"), row.get("Name")].map(str::to_owned))
            })
        };
        assert_eq!(
            read("CLUSTER: lab\n1~a|b\n2|c~\n3~~\n").unwrap(),
            [["1", "a|b\n2|c"], ["3", ""]]
        );
        assert!(read("").unwrap().is_empty());
        assert!(
            ["1~a~\n2~", "1~a~\n2", "Unexpected text\n"].iter().all(|output| read(output).is_err())
        );
    }
}
