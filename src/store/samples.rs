//! Samples: rows for the open hour, chunks for the past.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::field::params;
use super::{Store, chunk};
use crate::model::{DeviceId, Millis, RawJobId, Sample, Series, SeriesKey, Span, StreamId, UnixMs};

/// No job has this id.
const NO_JOB: RawJobId = RawJobId(0);

type Stored = (DeviceId, RawJobId, Vec<u8>);

fn decode(rows: Vec<Stored>) -> Result<Series> {
    let mut series = Series::new();
    for (device, job, bytes) in rows {
        let samples = chunk::decode(&bytes)
            .with_context(|| format!("the stored samples of device {device} are damaged"))?;
        series
            .entry(SeriesKey { device, job: (job != NO_JOB).then_some(job) })
            .or_default()
            .extend(samples);
    }
    Ok(series)
}

impl Store {
    /// Replaces the open hour's samples from a moment on.
    pub fn put_samples(&self, from: UnixMs, series: &Series) -> Result<()> {
        self.db.execute("DELETE FROM head WHERE start_ms >= ?", &params![from])?;
        for (key, samples) in series {
            for sample in samples {
                let row = params![
                    sample.span.start,
                    key.device,
                    key.job.unwrap_or(NO_JOB),
                    chunk::encode(&[*sample])?
                ];
                self.db.execute(
                    "INSERT INTO head (start_ms, device, job, sample) VALUES (?, ?, ?, ?)",
                    &row,
                )?;
            }
        }
        Ok(())
    }

    /// The end of the newest sample that is not yet in a chunk.
    pub fn samples_end(&self) -> Result<Option<UnixMs>> {
        let newest = self.db.all("SELECT device, job, sample FROM head WHERE start_ms = (SELECT MAX(start_ms) FROM head)", &[])?;
        Ok(decode(newest)
            .unwrap_or_default()
            .values()
            .flatten()
            .map(|sample| sample.span.end)
            .max())
    }

    /// Packs the hours that ended by `before` into chunks.
    pub fn seal(&self, stream: StreamId, before: UnixMs) -> Result<()> {
        let before = before.floor(Millis::HOUR);
        let sql =
            "SELECT start_ms, device, job, sample FROM head WHERE start_ms < ? ORDER BY start_ms";
        let mut hours: BTreeMap<(UnixMs, DeviceId, RawJobId), Vec<Sample>> = BTreeMap::new();
        for (start, (device, job, bytes)) in
            self.db.all::<(UnixMs, Stored)>(sql, &params![before])?
        {
            // One damaged row must not stop the recording.
            hours
                .entry((start.floor(Millis::HOUR), device, job))
                .or_default()
                .extend(chunk::decode(&bytes).unwrap_or_default());
        }
        for ((_, device, job), samples) in hours {
            let Some(first) = samples.first() else { continue };
            let row = params![stream, first.span.start, device, job, chunk::encode(&samples)?];
            self.db.upsert(
                "chunk",
                "stream, start_ms, device, job",
                "stream, start_ms, device, job, samples",
                &row,
            )?;
        }
        self.db.execute("DELETE FROM head WHERE start_ms < ?", &params![before]).map(drop)
    }

    /// At least the samples that overlap a span. The inner error is for damaged ones.
    pub(super) fn series(&self, stream: StreamId, span: Span) -> Result<Result<Series>> {
        let sql = "SELECT device, job, samples FROM chunk WHERE stream = ? AND start_ms >= ? AND start_ms < ? ORDER BY start_ms";
        let mut rows: Vec<Stored> =
            self.db.all(sql, &params![stream, span.start.floor(Millis::HOUR), span.end])?;
        // No sample crosses a quarter-hour.
        let sql = "SELECT device, job, sample FROM head WHERE start_ms >= ? AND start_ms < ? ORDER BY start_ms";
        rows.extend(self.db.all(sql, &params![span.start.floor(Millis::QUARTER), span.end])?);
        Ok(decode(rows))
    }
}
