//! What has been announced, and the events that wait to be sent. Collectors that share a database
//! share all of it, so each event is queued once and sent by one of them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use crate::model::UnixMs;
use crate::model::action::{ActionId, PolicyAction};
use crate::model::health::ProblemId;
use crate::model::notification::{
    DestinationName, Look, Pace, PendingAction, QueuedEvent, QueuedEventId, WatchedProblem,
};
use crate::store::Store;
use crate::store::sql::row::{columns, params};

/// The id of the last action that notifications have dealt with. It is set while they are on.
const LAST_ACTION: &str = "notify_last_action";
/// Each kind of look for problems has a setting with this prefix, once it has been done.
const HAS_LOOKED: &str = "notify_has_looked_";
const PROBLEM_COLUMNS: &str =
    "subject, content, look, announced, absent_since_ms, cleared_ms, return_count";

columns!(Pace { spent_until: UnixMs, leased_until: UnixMs });

struct ProblemRow {
    json: String,
    look: String,
    is_announced: bool,
    absent_since: Option<UnixMs>,
    cleared: Option<UnixMs>,
    returns: u32,
}
columns!(ProblemRow {
    json: String, look: String, is_announced: bool, absent_since: Option<UnixMs>,
    cleared: Option<UnixMs>, returns: u32,
});

impl ProblemRow {
    fn of(watched: &WatchedProblem) -> Result<Self> {
        let WatchedProblem { is_announced, absent_since, cleared, returns, .. } = *watched;
        let json = serde_json::to_string(&watched.problem)?;
        let look = watched.look.word().to_owned();
        Ok(Self { json, look, is_announced, absent_since, cleared, returns })
    }

    fn read(self) -> Result<WatchedProblem> {
        let Self { json, look, is_announced, absent_since, cleared, returns } = self;
        let problem = serde_json::from_str(&json)?;
        let look = Look::from_word(&look).context("the database has a bad Look")?;
        Ok(WatchedProblem { problem, look, is_announced, absent_since, cleared, returns })
    }
}

impl Store {
    /// Returns the last action that needs no notification any more. When notifications have just
    /// been turned on, that is the last action of all.
    pub fn last_notified_action(&self) -> Result<ActionId> {
        if let Some(id) = self.numeric_setting(LAST_ACTION)? {
            return Ok(ActionId(id));
        }
        self.write(|| {
            let newest = self.db.value::<i64>("SELECT MAX(id) FROM act", &[])?;
            let id = self.numeric_setting(LAST_ACTION)?.or(newest).unwrap_or_default();
            self.put_setting(LAST_ACTION, &id.to_string())?;
            Ok(ActionId(id))
        })
    }

    /// Returns the actions after one, oldest first.
    pub fn actions_after(&self, ActionId(last): ActionId) -> Result<Vec<PendingAction>> {
        let sql = "SELECT id, content, outcome, letter FROM act WHERE id > ? ORDER BY id";
        let rows: Vec<(i64, String, Option<String>, Option<i64>)> =
            self.db.all(sql, &params![last])?;
        let mut pending = Vec::new();
        for (id, json, outcome, email) in rows {
            let action = PolicyAction { outcome, ..serde_json::from_str(&json)? };
            pending.push(PendingAction { id: ActionId(id), action, has_email: email.is_some() });
        }
        Ok(pending)
    }

    /// Returns false, and changes nothing, if another collector has gone past `from` meanwhile.
    /// Call it within a write.
    pub fn advance_notified_actions(&self, from: ActionId, to: ActionId) -> Result<bool> {
        if self.numeric_setting(LAST_ACTION)? != Some(from.0) {
            return Ok(false);
        }
        self.put_setting(LAST_ACTION, &to.0.to_string())?;
        Ok(true)
    }

    /// Forgets all that notifications know, so that turning them on again does not send what
    /// happened while they were off.
    pub fn forget_notifications(&self) -> Result<()> {
        if self.setting(LAST_ACTION)?.is_none() {
            return Ok(());
        }
        self.write(|| {
            let sql = "DELETE FROM setting WHERE name = ? OR name LIKE ?";
            self.db.execute(sql, &params![LAST_ACTION, format!("{HAS_LOOKED}%")])?;
            self.db.script(
                "DELETE FROM notify_event; DELETE FROM notify_pace; DELETE FROM notify_problem",
            )
        })
    }

    /// True if this look has been done since notifications were turned on.
    pub fn has_done(&self, look: Look) -> Result<bool> {
        Ok(self.setting(&format!("{HAS_LOOKED}{}", look.word()))?.is_some())
    }

    /// Call it within a write.
    pub fn note_done(&self, look: Look) -> Result<()> {
        self.put_setting(&format!("{HAS_LOOKED}{}", look.word()), "1")
    }

    /// Returns each watched problem under its subject.
    pub fn watched_problems(&self) -> Result<BTreeMap<ProblemId, WatchedProblem>> {
        let sql = format!("SELECT {PROBLEM_COLUMNS} FROM notify_problem");
        let rows: Vec<(i64, ProblemRow)> = self.db.all(&sql, &[])?;
        rows.into_iter().map(|(subject, row)| Ok((ProblemId(subject), row.read()?))).collect()
    }

    /// Stores a watched problem, or with None forgets it. Call it within a write.
    pub fn put_watched_problem(
        &self,
        ProblemId(subject): ProblemId,
        watched: Option<&WatchedProblem>,
    ) -> Result<()> {
        let Some(watched) = watched else {
            let sql = "DELETE FROM notify_problem WHERE subject = ?";
            return self.db.execute(sql, &params![subject]);
        };
        let row = params![subject, ProblemRow::of(watched)?];
        self.db.upsert("notify_problem", "subject", PROBLEM_COLUMNS, &row)
    }

    /// Call it within a write.
    pub fn queue_event(&self, to: &DestinationName, json: &str, now: UnixMs) -> Result<()> {
        self.db.append("notify_event", "destination, posted_ms, content", &params![to.0, now, json])
    }

    /// Returns the events that wait for a destination, oldest first.
    pub fn queued_events(&self, to: &DestinationName) -> Result<Vec<QueuedEvent>> {
        let sql =
            "SELECT id, posted_ms, content FROM notify_event WHERE destination = ? ORDER BY id";
        let rows: Vec<(i64, UnixMs, String)> = self.db.all(sql, &params![to.0])?;
        let event = |(id, posted, json)| QueuedEvent { id: QueuedEventId(id), posted, json };
        Ok(rows.into_iter().map(event).collect())
    }

    pub fn newest_queued_event(&self, to: &DestinationName) -> Result<Option<QueuedEventId>> {
        let sql = "SELECT MAX(id) FROM notify_event WHERE destination = ?";
        Ok(self.db.value(sql, &params![to.0])?.map(QueuedEventId))
    }

    /// Removes a destination's events up to and including one. Call it within a write.
    pub fn remove_sent_events(&self, to: &DestinationName, last: QueuedEventId) -> Result<()> {
        let sql = "DELETE FROM notify_event WHERE destination = ? AND id <= ?";
        self.db.execute(sql, &params![to.0, last.0])
    }

    /// Drops the events that were posted before a moment, and returns how many each destination
    /// has lost.
    pub fn expire_events(&self, before: UnixMs) -> Result<Vec<(DestinationName, u32)>> {
        let sql = "SELECT destination, COUNT(*) FROM notify_event WHERE posted_ms < ? GROUP BY 1";
        let expired: Vec<(String, u32)> = self.db.all(sql, &params![before])?;
        if !expired.is_empty() {
            let sql = "DELETE FROM notify_event WHERE posted_ms < ?";
            self.write(|| self.db.execute(sql, &params![before]))?;
        }
        Ok(expired.into_iter().map(|(name, count)| (DestinationName(name), count)).collect())
    }

    pub fn pace(&self, to: &DestinationName) -> Result<Pace> {
        let sql = "SELECT spent_until_ms, leased_until_ms FROM notify_pace WHERE destination = ?";
        Ok(self.db.one(sql, &params![to.0])?.unwrap_or_default())
    }

    /// Call it within a write.
    pub fn put_pace(&self, to: &DestinationName, pace: Pace) -> Result<()> {
        let columns = "destination, spent_until_ms, leased_until_ms";
        self.db.upsert("notify_pace", "destination", columns, &params![to.0, pace])
    }
}
