//! The checks of notifications: their command on the host that runs it, and a test notification.

use anyhow::ensure;

use super::{Doctor, Outcome};
use crate::api::{TestNotifyOutcome, client};
use crate::scheduler::notify::check_program;

impl Doctor<'_> {
    pub(super) fn notify(&self) -> Outcome {
        if self.test_notify {
            return self.send_test_notification();
        }
        let settings = &self.config.notify;
        if !settings.is_on() || !self.is_sender() {
            return Ok(None);
        }
        if let Some(command) = &settings.command {
            check_program(&command.program)?;
        }
        Ok(Some("notifications are on. To test them, run `sudo sgpu doctor --test-notify`".into()))
    }

    fn send_test_notification(&self) -> Outcome {
        let TestNotifyOutcome { host, sent, failures } = client::test_notify(self.config)?;
        ensure!(failures.is_empty(), "in the service on {host}, {}", failures.join(". And "));
        ensure!(
            !sent.is_empty(),
            "the service on {host} has nowhere to send notifications: set `command` or `mail_to` \
             under [notify] there, and restart it"
        );
        Ok(Some(format!(
            "the service on {host} sent a test notification by {}. sgpu cannot see whether it \
             arrives: look for it there",
            sent.join(" and by ")
        )))
    }
}
