//! The warnings and cancellations of the idle policy. They are in the table `act`, whose column
//! `letter` refers to the email in the outbox. The collector that first stores an action carries it
//! out, so collectors that share a database do each thing once.

use anyhow::Result;

use crate::model::action::{ActionId, ActionKind, PolicyAction};
use crate::model::email::Email;
use crate::model::{Run, Span, UnixMs, Visibility};
use crate::store::Store;
use crate::store::sql::row::{Where, params, read_columns};

/// An action, with the state of its email if it has one.
struct ActionRow {
    json: String,
    outcome: Option<String>,
    recipient: Option<String>,
    sent: Option<UnixMs>,
    failure: Option<String>,
}
read_columns!(ActionRow {
    json: String, outcome: Option<String>, recipient: Option<String>, sent: Option<UnixMs>,
    failure: Option<String>,
});

impl ActionRow {
    fn into_action(self) -> Result<PolicyAction> {
        let mut outcomes = Vec::from_iter(self.outcome);
        if let Some(recipient) = self.recipient {
            let failure = self.failure.as_deref().unwrap_or("it is in the outbox");
            outcomes.push(match self.sent {
                Some(_) => format!("mailed {recipient}"),
                None => format!("not yet mailed: {failure}"),
            });
        }
        let outcome = if outcomes.is_empty() { None } else { Some(outcomes.join("; ")) };
        Ok(PolicyAction { outcome, ..serde_json::from_str(&self.json)? })
    }
}

impl Store {
    /// Returns a run's actions, oldest first, each with the time at which its email was sent.
    pub fn actions_of_run(&self, run: &Run) -> Result<Vec<(PolicyAction, Option<UnixMs>)>> {
        let sql = "SELECT a.content, o.sent_ms FROM act a LEFT JOIN outbox o ON o.id = a.letter \
            WHERE a.raw_id = ? AND a.cluster = ? AND a.slurm_start_ms = ? ORDER BY a.id";
        let rows: Vec<(String, Option<UnixMs>)> =
            self.db.all(sql, &params![run.job.raw_id, run.cluster, run.job.slurm_start])?;
        rows.into_iter()
            .map(|(content, sent)| Ok((serde_json::from_str(&content)?, sent)))
            .collect()
    }

    /// The real cancellations since a moment that have no email to their owner yet.
    pub fn unconfirmed_cancellations(
        &self,
        since: UnixMs,
    ) -> Result<Vec<(ActionId, PolicyAction)>> {
        let sql = "SELECT id, content FROM act WHERE at_ms > ? AND kind = ? AND letter IS NULL";
        let rows: Vec<(i64, String)> =
            self.db.all(sql, &params![since, ActionKind::Cancellation])?;
        let mut cancellations = Vec::new();
        for (id, content) in rows {
            let action: PolicyAction = serde_json::from_str(&content)?;
            if !action.is_dry_run {
                cancellations.push((ActionId(id), action));
            }
        }
        Ok(cancellations)
    }

    /// Returns the cancellations since a moment, those of a dry run included.
    pub fn cancellations_since(&self, since: UnixMs) -> Result<Vec<PolicyAction>> {
        let sql = "SELECT content FROM act WHERE at_ms > ? AND kind = ?";
        let rows: Vec<String> = self.db.all(sql, &params![since, ActionKind::Cancellation])?;
        rows.iter().map(|content| Ok(serde_json::from_str(content)?)).collect()
    }

    /// Call it within a write.
    pub fn add_action(&self, action: &PolicyAction) -> Result<ActionId> {
        let row = params![
            action.at,
            action.kind,
            action.cluster,
            action.job.raw_id,
            action.job.slurm_start,
            action.job.uid,
            action.job.account,
            serde_json::to_string(action)?
        ];
        let columns = "at_ms, kind, cluster, raw_id, slurm_start_ms, uid, account, content";
        self.db.insert("act", columns, &row).map(ActionId)
    }

    /// Removes an action that was stored but not carried out. Within a write.
    pub fn withdraw_action(&self, ActionId(id): ActionId) -> Result<()> {
        self.db.execute("DELETE FROM act WHERE id = ?", &params![id])
    }

    /// Stores an action's outcome and queues its email, unless it already has an email.
    /// Within a write.
    pub fn finish_action(
        &self,
        ActionId(id): ActionId,
        outcome: Option<&str>,
        email: Option<&Email>,
        now: UnixMs,
    ) -> Result<()> {
        let sql = "SELECT id FROM act WHERE id = ? AND letter IS NULL";
        if self.db.one::<i64>(sql, &params![id])?.is_none() {
            return Ok(());
        }
        let email = email.map(|email| self.add_to_outbox(email, now)).transpose()?;
        self.db.update("act", "outcome, letter", &params![outcome.map(str::to_owned), email, id])
    }

    /// Returns the actions in a window, oldest first.
    pub fn actions(&self, window: Span, visible: &Visibility) -> Result<Vec<PolicyAction>> {
        let mut filter = Where::default();
        filter.visible("a", visible).and("a.at_ms >= ? AND a.at_ms < ?", params![window]);
        let sql = format!(
            "SELECT a.content, a.outcome, o.recipient, o.sent_ms, o.failure FROM act a \
             LEFT JOIN outbox o ON o.id = a.letter WHERE {} ORDER BY a.id",
            filter.sql()
        );
        let rows: Vec<ActionRow> = self.db.all(&sql, &filter.params)?;
        rows.into_iter().map(ActionRow::into_action).collect()
    }
}
