//! SLUIDs: the unique ids that Slurm gives each run of a job from 25.11, such as `sEKNKTV3WPV500`.

use std::fmt;

use anyhow::{Result, anyhow};

use super::client::{SlurmClient, SlurmCommand};
use crate::model::JobId;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sluid(String);

impl Sluid {
    /// A step's id (`sEKNKTV3WPV500.0`) is read as its job. Case does not matter, as in Slurm.
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text.trim().split('.').next()?.strip_prefix(['s', 'S'])?;
        let is_valid =
            digits.len() == 13 && digits.bytes().all(|byte| byte.is_ascii_alphanumeric());
        is_valid.then(|| Self(format!("s{}", digits.to_ascii_uppercase())))
    }
}

impl fmt::Display for Sluid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl SlurmClient {
    /// Asks the controller, and then slurmdbd, which job has this SLUID.
    pub fn job_of_sluid(&self, sluid: &Sluid) -> Result<JobId> {
        let jobs = format!("--jobs={sluid}");
        let query = |program, arguments: &[&str], fields: &'static [&'static str; 2]| {
            let request = SlurmCommand::table(program, arguments, fields);
            let ids = self.send(&request, |request, output| {
                request.rows(output, |row| {
                    let [id, row_sluid] = fields.map(|field| row.get(field));
                    if row_sluid != sluid.0 {
                        return None;
                    }
                    JobId::parse(id.split("_[").next()?)
                })
            })?;
            ids.first().copied().ok_or_else(|| anyhow!("{program} does not list it"))
        };
        let from_controller = query("squeue", &["--states=all", &jobs], &["JobArrayID", "Sluid"]);
        from_controller.or_else(|cause| {
            let arguments = ["--allusers", "--allocations", "--duplicates", &jobs];
            query("sacct", &arguments, &["JobID", "SLUID"]).map_err(|_| {
                anyhow!(
                    "Slurm did not say which job has the SLUID {sluid}, so give the job's id \
                     instead ({cause:#})"
                )
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sluid_is_read_in_any_case_and_nothing_else_is_one() {
        for (text, expected) in [
            ("sEKNKTV3WPV500", Some("sEKNKTV3WPV500")),
            ("Seknktv3wpv500.batch", Some("sEKNKTV3WPV500")),
            ("sEKNKTV3WPV50", None),
            ("sEKNKTV3WP,500", None),
            ("12345678901234", None),
        ] {
            assert_eq!(Sluid::parse(text).map(|id| id.to_string()).as_deref(), expected, "{text}");
        }
    }
}
