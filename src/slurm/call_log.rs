//! Writes one debug line for each Slurm command that sgpu runs, with the time that it took.

use std::time::Instant;

use anyhow::Result;

/// These arguments only choose the form of the output, and would bury the others.
const OMITTED: [&str; 6] =
    ["--local", "--noheader", "--parsable", "--Format=", "--format=", "--delimiter="];
/// A list of job ids can be thousands long.
const MAX_ARGUMENT_CHARS: usize = 60;

/// Makes the call, and logs it under `summary`.
pub(super) fn timed<T>(summary: &str, call: impl FnOnce() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    let result = call();
    let millis = started.elapsed().as_millis();
    match &result {
        Ok(_) => tracing::debug!("slurm call: {summary} took {millis} ms"),
        Err(error) => {
            tracing::debug!("slurm call: {summary} took {millis} ms and failed: {error:#}")
        }
    }
    result
}

/// Shortens a command line to the part that says what was asked.
pub(super) fn summary(program: &str, arguments: &[String]) -> String {
    let mut text = program.to_owned();
    for argument in arguments {
        if OMITTED.iter().any(|prefix| argument.starts_with(prefix)) {
            continue;
        }
        text.push(' ');
        text.extend(argument.chars().take(MAX_ARGUMENT_CHARS));
        if argument.chars().count() > MAX_ARGUMENT_CHARS {
            text.push_str("...");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use crate::slurm::client::SlurmCommand;

    #[test]
    fn a_summary_omits_the_output_format_and_cuts_long_lists() {
        let squeue = SlurmCommand::table("squeue", &["--jobs=7", "--states=all"], &["JobID"]);
        assert_eq!(squeue.summary(), "squeue --jobs=7 --states=all");
        let jobs = format!("--jobs={}", "1,".repeat(5000));
        let sacct = SlurmCommand::table("sacct", &[&jobs], &["JobID"]);
        assert_eq!(sacct.summary(), format!("sacct {}...", &jobs[..60]));
    }
}
