//! Runs Slurm's commands, and reads their tables so that no job's name can shift a field.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::config;
use crate::exec;

/// Variables that would silently filter, redirect or reformat an answer.
pub(super) const MEDDLING: [&str; 6] =
    ["SQUEUE_", "SINFO_", "SCONTROL_", "SACCT_", "SACCTMGR_", "SLURM_CLUSTERS"];

pub(super) const SETTINGS: [(&str, &str); 2] =
    [("SLURM_TIME_FORMAT", "%s"), ("SLURM_BITSTR_LEN", "0")];

#[derive(Clone, Debug)]
pub struct Client {
    bin_dir: PathBuf,
    conf: Option<PathBuf>,
    pub(super) deadline: Duration,
}

/// One line of a table. A field that was not asked for is empty.
pub(super) struct Row<'a> {
    fields: &'a [&'a str],
    values: &'a [&'a str],
}

impl<'a> Row<'a> {
    pub fn get(&self, field: &str) -> &'a str {
        self.fields
            .iter()
            .position(|each| *each == field)
            .and_then(|at| self.values.get(at))
            .copied()
            .unwrap_or_default()
    }
}

impl Client {
    pub fn new(settings: &config::Slurm, deadline: Duration) -> Self {
        Self {
            bin_dir: settings.bin_dir.clone().unwrap_or_default(),
            conf: settings.conf.clone(),
            deadline,
        }
    }

    pub(super) fn run(&self, program: &'static str, arguments: &[&str]) -> Result<String> {
        self.send(&Request::plain(program, arguments))
    }

    pub(super) fn send(&self, Request { program, arguments, .. }: &Request) -> Result<String> {
        let mut command = Command::new(self.bin_dir.join(program));
        for (name, _) in std::env::vars_os() {
            if MEDDLING.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
            {
                command.env_remove(name);
            }
        }
        command.args(arguments).envs(SETTINGS);
        command.envs(self.conf.iter().map(|conf| ("SLURM_CONF", conf)));
        Ok(exec::run(command, self.deadline)?)
    }
}

pub(super) fn new_token() -> String {
    format!("~{}~", &uuid::Uuid::new_v4().simple().to_string()[..12])
}

/// A command line, and how to read the table that it prints.
pub(super) struct Request {
    pub program: &'static str,
    pub arguments: Vec<String>,
    pub token: String,
    fields: &'static [&'static str],
}

impl Request {
    pub fn plain(program: &'static str, arguments: &[&str]) -> Self {
        Self {
            program,
            arguments: arguments.iter().map(|word| (*word).to_owned()).collect(),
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

    pub fn rows<T>(&self, output: &str, read: impl Fn(&Row) -> Option<T>) -> Result<Vec<T>> {
        let (fields, mut values): (_, Vec<&str>) =
            (self.fields, output.split(&self.token).collect());
        let rest = values.pop().unwrap_or_default();
        // With -M, a line that names the cluster may come first.
        let is_over =
            rest.lines().all(|line| line.trim().is_empty() || line.starts_with("CLUSTER: "));
        ensure!(
            is_over && values.len().is_multiple_of(fields.len()),
            "{}'s answer ends in the middle of a row",
            self.program
        );
        // A row's first field follows the last row's newline.
        values
            .iter_mut()
            .step_by(fields.len())
            .for_each(|first| *first = first.rsplit('\n').next().unwrap_or_default());
        Ok(values.chunks(fields.len()).filter_map(|values| read(&Row { fields, values })).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_shifts_no_field_and_a_cut_answer_is_refused() {
        let request = Request::table("squeue", &[], &["JobID", "Name"]);
        let read = |output: &str| {
            request.rows(&output.replace('~', &request.token), |row| {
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
