//! Reads the output of `sacct --json` one job at a time, so that a dump of any size fits in memory.
//!
//! The fields have kept their places since Slurm 22.05, but some have changed their form:
//! - From 23.02, a number that may be unset is `{"set": true, "infinite": false, "number": 5}`.
//! - From 23.11, a state is a list: the base state, and then its flags.
//! - Before 23.11, every job that exited by itself has the status `SUCCESS` and the code 0.

use std::fmt;
use std::io::BufRead;

use anyhow::{Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::Place;
use super::fields::{Columns, Fields};

const HOW_TO_SAVE: &str = "save `sacct -a -X -D --json`";
/// Slurm's `NO_VAL`. This number and the next stand for "unset" and "unlimited".
const NO_VALUE: u32 = 0xffff_fffe;

/// The fields of a job that sgpu reads. The others, such as its steps, are skipped.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "a job")]
struct JsonJob {
    job_id: Value,
    array: Value,
    het: Value,
    cluster: Value,
    name: Value,
    user: Value,
    account: Value,
    partition: Value,
    qos: Value,
    state: Value,
    exit_code: Value,
    restart_cnt: Value,
    time: Value,
    nodes: Value,
    tres: Value,
    comment: Value,
}

type JsonColumn = (&'static str, fn(&JsonJob) -> Option<String>);

/// How each of sacct's columns is made from a job.
const COLUMNS: [JsonColumn; 20] = [
    ("jobid", JsonJob::shown_id),
    ("jobidraw", |job| number_text(&job.job_id)),
    ("cluster", |job| text(&job.cluster)),
    ("jobname", |job| text(&job.name)),
    ("user", |job| text(&job.user)),
    ("account", |job| text(&job.account)),
    ("partition", |job| text(&job.partition)),
    ("qos", |job| text(&job.qos).filter(|qos| qos != "Unknown")),
    ("state", JsonJob::state),
    ("exitcode", JsonJob::exit_code),
    ("restarts", |job| number_text(&job.restart_cnt)),
    ("submit", |job| number_text(&job.time["submission"])),
    ("eligible", |job| number_text(&job.time["eligible"])),
    ("start", |job| number_text(&job.time["start"]).or(Some("None".to_owned()))),
    ("end", |job| number_text(&job.time["end"])),
    ("elapsedraw", |job| number_text(&job.time["elapsed"])),
    ("timelimitraw", |job| number_text(&job.time["limit"])),
    ("nodelist", |job| text(&job.nodes)),
    ("alloctres", JsonJob::allocated_tres),
    ("admincomment", |job| text(&job.comment["administrator"])),
];

fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        // A script that the dump went through may have turned 61 into 61.0.
        Value::Number(number) => Some(number.to_string().trim_end_matches(".0").to_owned()),
        _ => None,
    }
}

/// Returns None for a number that is unset or unlimited. A value that is no number is passed on as
/// it is, so that the error for its row can show it.
fn number_text(value: &Value) -> Option<String> {
    let value = if value["set"] == true { &value["number"] } else { value };
    text(value).filter(|_| value.as_f64().is_none_or(|number| number < NO_VALUE.into()))
}

impl JsonJob {
    fn fields<'a>(&self, columns: &'a Columns) -> Result<Fields<'a>> {
        ensure!(
            self.time.get("start").is_some() && self.tres["allocated"].is_array(),
            "it lacks time.start or tres.allocated, so it is not from sacct: {HOW_TO_SAVE}"
        );
        let values = COLUMNS.iter().map(|(_, value)| value(self).unwrap_or_default()).collect();
        Ok(Fields { columns, values, cut: Vec::new() })
    }

    fn shown_id(&self) -> Option<String> {
        let part_of = |group: &Value, sign: char, position: &str| {
            let leader = number_text(&group["job_id"]).filter(|id| id != "0")?;
            Some(format!("{leader}{sign}{}", number_text(&group[position])?))
        };
        part_of(&self.array, '_', "task_id")
            .or_else(|| part_of(&self.het, '+', "job_offset"))
            .or_else(|| number_text(&self.job_id))
    }

    /// sacct shows a flag in place of the base state: `["PENDING", "REQUEUED"]` is `REQUEUED`.
    fn state(&self) -> Option<String> {
        match &self.state["current"] {
            Value::Array(words) => text(words.last()?),
            word => text(word),
        }
    }

    fn exit_code(&self) -> Option<String> {
        let code = &self.exit_code;
        let signal = &code["signal"];
        if let Some(signal) = number_text(&signal["id"]).or(number_text(&signal["signal_id"])) {
            return Some(format!("0:{signal}"));
        }
        let is_true = code["status"].is_array() || self.state()? == "COMPLETED";
        Some(format!("{}:0", number_text(&code["return_code"]).filter(|_| is_true)?))
    }

    fn allocated_tres(&self) -> Option<String> {
        let entry = |tres: &Value| {
            let kind = text(&tres["type"]).unwrap_or_default();
            let count = text(&tres["count"]).unwrap_or_default();
            match text(&tres["name"]).filter(|name| !name.is_empty()) {
                Some(name) => Some(format!("{kind}/{name}={count}")),
                // Energy is listed even if it was not measured.
                None => (!count.is_empty()).then(|| format!("{kind}={count}")),
            }
        };
        let entries: Vec<String> =
            self.tres["allocated"].as_array()?.iter().filter_map(entry).collect();
        Some(entries.join(","))
    }
}

/// Calls `visit` with each job. Several dumps may follow each other.
pub fn read(
    mut source: impl BufRead,
    visit: &mut dyn FnMut(Place, Result<Fields>) -> Result<()>,
) -> Result<()> {
    let columns: Columns = COLUMNS.iter().map(|(name, _)| (*name).to_owned()).zip(0..).collect();
    let mut jobs_read = 0;
    let mut visit_job = |job: JsonJob| {
        jobs_read += 1;
        visit(Place::JsonEntry(jobs_read), job.fields(&columns))
    };
    let mut reader = JobsReader { visit: &mut visit_job, failure: None };
    while skip_whitespace(&mut source)? {
        let parsed = reader.deserialize(&mut serde_json::Deserializer::from_reader(&mut source));
        match (reader.failure.take(), parsed) {
            (Some(failure), _) => return Err(failure),
            (None, Ok(())) => {}
            (None, Err(error)) if error.is_eof() => {
                bail!("its JSON is cut short ({error}): {HOW_TO_SAVE} again")
            }
            (None, Err(error)) => bail!("its JSON cannot be read ({error}): {HOW_TO_SAVE}"),
        }
    }
    Ok(())
}

/// Returns false if nothing else is left.
fn skip_whitespace(source: &mut impl BufRead) -> Result<bool> {
    loop {
        match source.fill_buf()?.first() {
            Some(byte) if byte.is_ascii_whitespace() => source.consume(1),
            other => return Ok(other.is_some()),
        }
    }
}

/// Walks through sacct's whole answer, or through a bare list of jobs.
struct JobsReader<'a> {
    visit: &'a mut dyn FnMut(JsonJob) -> Result<()>,
    /// Why the reading was stopped, if the JSON itself is not the cause.
    failure: Option<anyhow::Error>,
}

impl JobsReader<'_> {
    fn stop<E: de::Error>(&mut self, failure: anyhow::Error) -> E {
        self.failure = Some(failure);
        E::custom("stopped")
    }
}

impl<'de> DeserializeSeed<'de> for &mut JobsReader<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut JobsReader<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of jobs")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut jobs: A) -> Result<(), A::Error> {
        while let Some(job) = jobs.next_element()? {
            (self.visit)(job).map_err(|failure| self.stop::<A::Error>(failure))?;
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut answer: A) -> Result<(), A::Error> {
        let mut has_jobs = false;
        let mut errors = Value::Null;
        while let Some(key) = answer.next_key::<String>()? {
            match key.as_str() {
                "jobs" => {
                    has_jobs = true;
                    answer.next_value_seed(&mut *self)?;
                }
                "errors" => errors = answer.next_value()?,
                _ => {
                    answer.next_value::<IgnoredAny>()?;
                }
            }
        }
        if let Some(error) = errors.get(0) {
            return Err(
                self.stop(anyhow!("sacct reported an error, so jobs may be missing: {error}"))
            );
        }
        if !has_jobs {
            return Err(self.stop(anyhow!("its JSON has no list of \"jobs\": {HOW_TO_SAVE}")));
        }
        Ok(())
    }
}
