//! The check of the billing rates.

use anyhow::ensure;

use super::{DAEMON_DEADLINE, Doctor, Outcome};
use crate::accounting::billing;
use crate::query::ask_within;

impl Doctor<'_> {
    pub(super) fn billing(&self) -> Outcome {
        let settings = &self.config.billing;
        let overridden = billing::overridden_rules(settings);
        ensure!(overridden.is_empty(), "{}", overridden.join(". "));
        let Some(query) = billing::names_query(settings) else { return Ok(None) };
        // Other checks report a service that does not answer.
        let Ok(known) = ask_within(self.config, &query, DAEMON_DEADLINE) else { return Ok(None) };
        let unknown = billing::unknown_names(settings, &known.answer);
        if unknown.is_empty() {
            return Ok(Some("every rate can apply".to_owned()));
        }
        // This is no fault, since a new partition or account needs its rate before its first job.
        Ok(Some(format!("check the spelling, unless these are new: {}", unknown.join(" And "))))
    }
}
