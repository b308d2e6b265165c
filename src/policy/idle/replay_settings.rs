//! Chooses the times that a replay tries: those of the query, else of the config, else defaults.

use crate::config::{Config, Idle};
use crate::model::Millis;
use crate::model::query::ReplayQuery;

const DEFAULT_WARN_AFTER: Millis = Millis::HOUR;
const DEFAULT_CANCEL_AFTER: Millis = Millis::seconds(7200);

/// True if neither the query nor the config gives a time, so that the defaults are tried.
pub fn has_no_rule(query: &ReplayQuery, config: &Config) -> bool {
    let is_configured = config.idle.all().any(|settings| settings.warn_after.is_some());
    !is_configured && query.warn_after.is_none() && query.cancel_after.is_none()
}

/// Returns a partition's settings, with the times that were asked for in place of its own.
pub fn replay_settings(query: &ReplayQuery, config: &Config, partition: Option<&str>) -> Idle {
    let mut settings = config.idle.of(partition).clone();
    if has_no_rule(query, config) {
        settings.warn_after = Some(DEFAULT_WARN_AFTER);
        settings.cancel_after = Some(DEFAULT_CANCEL_AFTER);
    }
    if let Some(cancel_after) = query.cancel_after {
        settings.cancel_after = Some(cancel_after);
        if settings.warn_after.is_none_or(|warn_after| warn_after >= cancel_after) {
            settings.warn_after = Some(Millis(cancel_after.0 / 2));
        }
    }
    settings.warn_after = query.warn_after.or(settings.warn_after);
    if settings.cancel_after <= settings.warn_after {
        settings.cancel_after = None;
    }
    settings
}
