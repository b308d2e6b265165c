//! Drops detail as it ages. Runs, holds, events and the sums by day are kept for good.

use anyhow::Result;

use super::field::params;
use super::{Store, Stream};
use crate::model::{Millis, UnixMs};

const QUARTERS_FROM: &str = "quarter_hours_from_ms";

impl Store {
    /// Drops the samples, processes and evidence from before a moment.
    pub fn expire_samples(&self, stream: &mut Stream, before: UnixMs) -> Result<()> {
        let before = before.floor(Millis::HOUR);
        // A node that has had no sample has lost none, and can still book a job adopted late.
        if before <= stream.created.max(stream.samples_from) {
            return Ok(());
        }
        self.db.execute(
            "DELETE FROM chunk WHERE stream = ? AND start_ms < ?",
            &params![stream.id, before],
        )?;
        self.db.execute(
            "DELETE FROM process WHERE stream = ? AND end_ms < ?",
            &params![stream.id, before],
        )?;
        self.db.execute("DELETE FROM track WHERE done_ms < ?", &params![before])?;
        stream.samples_from = before;
        self.put_stream(stream)
    }

    /// Drops the quarter-hours of the days that ended before a moment.
    pub fn expire_quarters(&self, before: UnixMs) -> Result<()> {
        let end: Option<Option<UnixMs>> =
            self.db.one("SELECT MAX(end_ms) FROM day WHERE end_ms <= ?", &params![before])?;
        let Some(end) =
            end.flatten().filter(|end| self.quarters_from().is_ok_and(|from| from < *end))
        else {
            return Ok(());
        };
        self.db.execute("DELETE FROM usage WHERE start_ms < ?", &params![end])?;
        self.db.execute("DELETE FROM capacity WHERE start_ms < ?", &params![end])?;
        self.put_setting(QUARTERS_FROM, &end.to_string())
    }

    /// Before this, only whole days are known.
    pub(super) fn quarters_from(&self) -> Result<UnixMs> {
        Ok(self
            .setting(QUARTERS_FROM)?
            .map(|text| text.parse())
            .transpose()?
            .unwrap_or(UnixMs::EPOCH))
    }
}
