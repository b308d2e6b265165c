//! Stores samples. Each sample of the open hour is a row of `head`. When an hour has ended it is
//! sealed: the samples of each series are packed into one row of `chunk`.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::chunk;
use crate::model::replication::Chunk;
use crate::model::{DeviceId, EpochId, Millis, RawJobId, Sample, Series, SeriesKey, Span, UnixMs};
use crate::store::Store;
use crate::store::replication::journal::Change;
use crate::store::sql::row::{Value, params};

/// The series of a whole device is stored under this id, which no job has.
const NO_JOB: RawJobId = RawJobId(0);

const CHUNK: &str = "stream, start_ms, device, job, samples";

fn key(device: DeviceId, job: RawJobId) -> SeriesKey {
    SeriesKey { device, job: (job != NO_JOB).then_some(job) }
}

type EncodedSamples = (DeviceId, RawJobId, Vec<u8>);

fn decode(rows: Vec<EncodedSamples>) -> Result<Series> {
    let mut series = Series::new();
    for (device, job, bytes) in rows {
        let samples = chunk::decode(&bytes)
            .with_context(|| format!("the stored samples of device {device} are damaged"))?;
        series.entry(key(device, job)).or_default().extend(samples);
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
        let newest = self.db.all(
            "SELECT device, job, sample FROM head \
            WHERE start_ms = (SELECT MAX(start_ms) FROM head)",
            &[],
        )?;
        let series = decode(newest).unwrap_or_else(skip_damaged);
        Ok(series.values().flatten().map(|sample| sample.span.end).max())
    }

    /// Reads the open hour's samples. A damaged row counts as unmeasured, since it must not stop
    /// the recording.
    fn head(&self, span: Span) -> Result<Vec<(SeriesKey, Sample)>> {
        let sql = "SELECT device, job, sample FROM head WHERE start_ms >= ? AND start_ms < ? \
            ORDER BY start_ms";
        let mut samples = Vec::new();
        for (device, job, bytes) in self.db.all::<EncodedSamples>(sql, &params![span])? {
            match chunk::decode(&bytes) {
                Ok(mut decoded) => {
                    samples.extend(decoded.pop().map(|last| (key(device, job), last)))
                }
                Err(error) => tracing::debug!("a sample of device {device} is damaged: {error:#}"),
            }
        }
        Ok(samples)
    }

    /// The open hour's samples in a span, packed by series and hour.
    pub(in crate::store) fn open_chunks(&self, span: Span) -> Result<Vec<Chunk>> {
        let mut hours: BTreeMap<(UnixMs, SeriesKey), Vec<Sample>> = BTreeMap::new();
        for (key, sample) in self.head(span)? {
            hours.entry((sample.span.start.floor(Millis::HOUR), key)).or_default().push(sample);
        }
        let mut chunks = Vec::new();
        for ((_, series), samples) in hours {
            let Some(first) = samples.first() else { continue };
            chunks.push(Chunk {
                series,
                start: first.span.start,
                samples: chunk::encode(&samples)?,
            });
        }
        Ok(chunks)
    }

    /// Packs the hours that ended by `before` into chunks.
    pub fn seal(&self, epoch: EpochId, before: UnixMs) -> Result<()> {
        let before = before.floor(Millis::HOUR);
        for chunk in self.open_chunks(Span::new(UnixMs::EPOCH, before))? {
            self.db.upsert("chunk", "stream, start_ms, device, job", CHUNK, &row(epoch, &chunk))?;
            self.note_change(Change::Hour, chunk.start.floor(Millis::HOUR))?;
        }
        self.db.execute("DELETE FROM head WHERE start_ms < ?", &params![before])
    }

    /// Adds a chunk to an hour that has ended.
    pub(in crate::store) fn put_sealed(
        &self,
        epoch: EpochId,
        series: SeriesKey,
        samples: &[Sample],
    ) -> Result<()> {
        let Some(start) = samples.first().map(|sample| sample.span.start) else { return Ok(()) };
        let chunk = Chunk { series, start, samples: chunk::encode(samples)? };
        self.db.upsert("chunk", "stream, start_ms, device, job", CHUNK, &row(epoch, &chunk))?;
        self.note_change(Change::Hour, start.floor(Millis::HOUR))
    }

    /// The chunks that start in a span, oldest first.
    pub(in crate::store) fn chunks(&self, epoch: EpochId, span: Span) -> Result<Vec<Chunk>> {
        let sql = "SELECT start_ms, device, job, samples FROM chunk WHERE stream = ? \
            AND start_ms >= ? AND start_ms < ? ORDER BY start_ms";
        let rows = self.db.all::<(UnixMs, EncodedSamples)>(sql, &params![epoch, span])?.into_iter();
        Ok(rows
            .map(|(start, (device, job, samples))| Chunk {
                series: key(device, job),
                start,
                samples,
            })
            .collect())
    }

    /// Replaces the chunks that start in a span.
    pub(in crate::store) fn put_chunks(
        &self,
        epoch: EpochId,
        span: Span,
        chunks: &[Chunk],
    ) -> Result<()> {
        self.db.execute(
            "DELETE FROM chunk WHERE stream = ? AND start_ms >= ? AND start_ms < ?",
            &params![epoch, span],
        )?;
        self.db.append(
            "chunk",
            CHUNK,
            &chunks.iter().flat_map(|chunk| row(epoch, chunk)).collect::<Vec<Value>>(),
        )
    }

    /// Returns the samples that overlap a span, and perhaps more. The inner error means that some
    /// are damaged.
    pub(in crate::store) fn series(&self, epoch: EpochId, span: Span) -> Result<Result<Series>> {
        let chunks =
            self.chunks(epoch, Span::new(span.start.floor(Millis::HOUR), span.end))?.into_iter();
        let rows: Vec<EncodedSamples> = chunks
            .map(|chunk| (chunk.series.device, chunk.series.job.unwrap_or(NO_JOB), chunk.samples))
            .collect();
        let mut series = decode(rows);
        if let Ok(series) = &mut series
            && self.db.is_sqlite()
        {
            // No sample crosses a quarter-hour.
            for (key, sample) in
                self.head(Span::new(span.start.floor(Millis::QUARTER), span.end))?
            {
                series.entry(key).or_default().push(sample);
            }
        }
        Ok(series)
    }

    /// Works like [`Self::series`], but returns no samples if some are damaged.
    pub(in crate::store) fn readable_series(&self, epoch: EpochId, span: Span) -> Result<Series> {
        Ok(self.series(epoch, span)?.unwrap_or_else(skip_damaged))
    }
}

fn skip_damaged(error: anyhow::Error) -> Series {
    tracing::debug!("{error:#}; that time counts as unmeasured");
    Series::new()
}

fn row(epoch: EpochId, chunk: &Chunk) -> Vec<Value> {
    params![
        epoch,
        chunk.start,
        chunk.series.device,
        chunk.series.job.unwrap_or(NO_JOB),
        chunk.samples
    ]
}
