//! The check of mail, on the host that sends it.

use super::{Doctor, Outcome};
use crate::mail::Mailer;

impl Doctor<'_> {
    pub(super) fn mail(&self) -> Outcome {
        let (config, report) = (self.config, &self.config.report);
        let has_mail = !report.mail_to.is_empty()
            || !report.accounts.is_empty()
            || config.idle.all().any(|rules| rules.warn_after.is_some());
        let is_sender = config.collector.urls().is_empty()
            || (config.collector.listen.is_some() && !self.is_node)
            || config.state_dir.join(crate::store::COLLECTOR_FILE).exists();
        if !has_mail || !is_sender {
            return Ok(None);
        }
        Mailer::new(&config.mail)?.check().map(Some)
    }
}
