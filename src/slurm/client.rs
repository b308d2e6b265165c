//! Runs Slurm's commands, and reads their tables so that no job's name can shift a field.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::config;
use crate::exec;

/// Variables that would silently filter, redirect or reformat an answer.
const MEDDLING: [&str; 6] =
    ["SQUEUE_", "SINFO_", "SCONTROL_", "SACCT_", "SACCTMGR_", "SLURM_CLUSTERS"];

#[derive(Clone, Debug)]
pub struct Client {
    bin_dir: PathBuf,
    conf: Option<PathBuf>,
    deadline: Duration,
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

    pub(super) fn run(&self, program: &str, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new(self.bin_dir.join(program));
        for (name, _) in std::env::vars_os() {
            if MEDDLING.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
            {
                command.env_remove(name);
            }
        }
        command.args(arguments).env("SLURM_TIME_FORMAT", "%s").env("SLURM_BITSTR_LEN", "0");
        command.envs(self.conf.iter().map(|conf| ("SLURM_CONF", conf)));
        Ok(exec::run(command, self.deadline)?)
    }

    /// Names come out raw, so each field ends in a token that is new for each call.
    pub(super) fn table<T>(
        &self,
        program: &str,
        arguments: &[&str],
        fields: &[&str],
        read: impl Fn(&Row) -> Option<T>,
    ) -> Result<Vec<T>> {
        let token = format!("~{}~", &uuid::Uuid::new_v4().simple().to_string()[..12]);
        let format = match program {
            "sacct" => vec![
                format!("--format={}", fields.join(",")),
                "--parsable".into(),
                format!("--delimiter={token}"),
            ],
            _ => vec![format!("--Format={}:{token}", fields.join(&format!(":{token},")))],
        };
        let format: Vec<&str> = format.iter().map(String::as_str).collect();
        let output = self.run(program, &[arguments, &["--noheader"], &format].concat())?;
        rows(&output, &token, fields, read)
            .map_err(|error| error.context(format!("cannot read {program}'s answer")))
    }
}

pub(super) fn rows<T>(
    output: &str,
    token: &str,
    fields: &[&str],
    read: impl Fn(&Row) -> Option<T>,
) -> Result<Vec<T>> {
    let mut values: Vec<&str> = output.split(token).collect();
    let rest = values.pop().unwrap_or_default();
    ensure!(
        rest.trim().is_empty() && values.len().is_multiple_of(fields.len()),
        "it ends in the middle of a row"
    );
    // A row's first field follows the last row's newline.
    values.iter_mut().step_by(fields.len()).for_each(|first| *first = first.trim_start());
    Ok(values.chunks(fields.len()).filter_map(|values| read(&Row { fields, values })).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_forge_a_row_and_a_cut_answer_is_no_answer() {
        let read = |row: &Row| Some(format!("{}={}", row.get("JobID"), row.get("Name")));
        let rows = |output| rows(output, "~t~", &["JobID", "Name"], read);
        assert_eq!(rows("1~t~a|b\n2|c~t~\n3~t~ d~t~\n").unwrap(), ["1=a|b\n2|c", "3= d"]);
        assert_eq!(rows("").unwrap(), [""; 0]);
        assert!(rows("1~t~a~t~\n2~t~").is_err());
        assert!(rows("Unexpected text\n").is_err());
    }
}
