//! Runs Slurm's commands, and reads their tables so that no job's name can shift a field.

use std::borrow::Cow;
use std::io::Read;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::config;
use crate::sys::exec::{self, ExecError};

/// Variables that would silently filter, redirect or reformat an answer.
pub(super) const MEDDLING: [&str; 7] =
    ["SCANCEL_", "SQUEUE_", "SINFO_", "SCONTROL_", "SACCT_", "SACCTMGR_", "SLURM_CLUSTERS"];

const CHUNK_BYTES: u64 = 16 << 10;
const MAX_ROW_BYTES: usize = 1 << 20;
pub(super) const SETTINGS: [(&str, &str); 2] =
    [("SLURM_TIME_FORMAT", "%s"), ("SLURM_BITSTR_LEN", "0")];

#[derive(Clone, Debug)]
pub struct SlurmClient {
    bin_dir: PathBuf,
    conf: Option<PathBuf>,
    pub(super) deadline: Duration,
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
            .position(|each| *each == field)
            .and_then(|at| self.values.get(at))
            .copied()
            .unwrap_or_default()
    }
}

impl SlurmClient {
    pub fn new(settings: &config::Slurm, deadline: Duration) -> Self {
        Self {
            bin_dir: settings.bin_dir.clone().unwrap_or_default(),
            conf: settings.conf.clone(),
            deadline,
        }
    }

    pub(super) fn run(&self, program: &'static str, arguments: &[&str]) -> Result<String> {
        Ok(exec::run(self.command(&SlurmCommand::plain(program, arguments)), self.deadline)?)
    }

    pub fn cancel(&self, shown_id: &str) -> Result<()> {
        self.run("scancel", &[shown_id]).map(drop)
    }

    /// Gives `read` the output. Why a command failed says more than what it printed.
    pub(super) fn send<T>(
        &self,
        request: &SlurmCommand,
        read: impl FnOnce(&SlurmCommand, &mut dyn Read) -> Result<T>,
    ) -> Result<T> {
        let mut output = exec::OutputStream::start(self.command(request), self.deadline)?;
        let answer = read(request, &mut output);
        output.finish().map_err(without_unknown_fields)?;
        answer
    }

    pub(super) fn command(
        &self,
        SlurmCommand { program, arguments, .. }: &SlurmCommand,
    ) -> Command {
        let mut command = Command::new(self.bin_dir.join(program));
        for (name, _) in std::env::vars_os() {
            if MEDDLING.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
            {
                command.env_remove(name);
            }
        }
        command.args(arguments).envs(SETTINGS);
        command.envs(self.conf.iter().map(|conf| ("SLURM_CONF", conf)));
        command
    }
}

/// An older squeue complains of each field that only newer ones have, but never fails over it.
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
        // With `fed_display`, these would mix in the jobs and nodes of a federation's other clusters.
        let local =
            matches!(program, "squeue" | "sinfo" | "scontrol" | "sacct").then_some("--local");
        Self {
            program,
            arguments: local.iter().chain(arguments).map(|word| (*word).to_owned()).collect(),
            token: String::new(),
            fields: &[],
        }
    }

    /// Names come out raw, so each field ends in a token that is new for each call.
    pub fn table(
        program: &'static str,
        arguments: &[&str],
        fields: &'static [&'static str],
    ) -> Self {
        let (mut request, token) =
            (Self::plain(program, &[arguments, &["--noheader"]].concat()), new_token());
        request.arguments.extend(match program {
            "sacct" => vec![
                format!("--format={}", fields.join(",")),
                "--parsable".into(),
                format!("--delimiter={token}"),
            ],
            _ => vec![format!("--Format={}:{token}", fields.join(&format!(":{token},")))],
        });
        Self { token, fields, ..request }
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
        let (finder, fields) = (memchr::memmem::Finder::new(&self.token), self.fields);
        let (mut rows, mut bytes) = (Vec::new(), Vec::new());
        while (&mut output).take(CHUNK_BYTES).read_to_end(&mut bytes)? > 0 {
            let ends: Vec<usize> = finder.find_iter(&bytes).collect();
            let mut start = 0;
            for row in ends.chunks_exact(fields.len()) {
                let field = |end: &usize| {
                    String::from_utf8_lossy(
                        &bytes[std::mem::replace(&mut start, end + self.token.len())..*end],
                    )
                };
                let texts: Vec<Cow<str>> = row.iter().map(field).collect();
                let mut values: Vec<&str> = texts.iter().map(Cow::as_ref).collect();
                // A row's first field follows the last row's newline.
                values[0] = values[0].rsplit('\n').next().unwrap_or_default();
                rows.extend(read(&OutputRow { fields, values: &values }));
            }
            bytes.drain(..start);
            ensure!(bytes.len() < MAX_ROW_BYTES, "{}'s answer is no table", self.program);
        }
        // With -M, a line that names the cluster may come first.
        let is_over = String::from_utf8_lossy(&bytes)
            .lines()
            .all(|line| line.trim().is_empty() || line.starts_with("CLUSTER: "));
        ensure!(is_over, "{}'s answer ends in the middle of a row", self.program);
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
