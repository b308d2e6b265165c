//! The local days by which the day caches are keyed. A day keeps the bounds that it was first
//! given, so a change of time zone rebuilds nothing.

use anyhow::Result;

use crate::model::{Millis, Span, UnixMs};
use crate::store::Store;
use crate::store::sql::row::params;

impl Store {
    /// Returns the day that holds a moment, and adds it to the `day` table if it is new.
    pub(in crate::store) fn day(&self, at: UnixMs) -> Result<Span> {
        if let Some((_, day)) = self.cache.borrow().days.range(..=at).next_back()
            && day.contains(at)
        {
            return Ok(*day);
        }
        let day = self.find_or_add_day(at)?;
        self.cache.borrow_mut().days.insert(day.start, day);
        Ok(day)
    }

    fn find_or_add_day(&self, at: UnixMs) -> Result<Span> {
        let before: Option<Span> = self.db.one(
            "SELECT start_ms, end_ms FROM day WHERE start_ms <= ? ORDER BY start_ms DESC LIMIT 1",
            &params![at],
        )?;
        if let Some(day) = before.filter(|day| day.contains(at)) {
            return Ok(day);
        }
        let next = self.db.one(
            "SELECT start_ms FROM day WHERE start_ms > ? ORDER BY start_ms LIMIT 1",
            &params![at],
        )?;
        // A new day is cut short where it would overlap a day of another time zone.
        let room =
            Span::new(before.map_or(UnixMs::EPOCH, |day| day.end), next.unwrap_or(UnixMs::NEVER));
        let local = self.zone.days(self.zone.date(at), 1);
        let day = Span::new(
            local.start.min(at).floor(Millis::QUARTER),
            local.end.max(at + Millis(1)).ceil(Millis::QUARTER),
        )
        .within(room);
        self.db.execute("INSERT INTO day (start_ms, end_ms) VALUES (?, ?)", &params![day])?;
        Ok(day)
    }
}
