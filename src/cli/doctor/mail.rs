//! The checks of mail: its settings on the host that sends it, and a test mail.

use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use lettre::Address;

use super::{Doctor, Outcome};
use crate::api::{TestMail, client};
use crate::mail::{MailQueue, Mailer};

/// How long a local mail agent is given to pass the test mail on.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(30);

impl Doctor<'_> {
    pub(super) fn mail(&self) -> Outcome {
        if let Some(address) = self.test_mail {
            return self.send_test_mail(address);
        }
        let config = self.config;
        let report = &config.report;
        let has_mail = !report.mail_to.is_empty()
            || !report.accounts.is_empty()
            || !config.notify.mail_to.is_empty()
            || config.idle.all().any(|rules| rules.warn_after.is_some() || rules.warn_stalled);
        if !has_mail || !self.is_sender() {
            return Ok(None);
        }
        ensure!(
            config.mail.user.is_some() == config.mail.password_file.is_some(),
            "a login to the mail server needs both `user` and `password_file` under [mail]"
        );
        let transport = Mailer::new(&config.mail)?.check()?;
        Ok(Some(format!(
            "{transport}. To test delivery, run `sudo sgpu doctor --test-mail ADDRESS`"
        )))
    }

    /// True on the host that sends mail and notifications.
    pub(super) fn is_sender(&self) -> bool {
        let config = self.config;
        config.collector.urls().is_empty()
            || (config.collector.listen.is_some() && !self.is_node)
            || config.state_dir.join(crate::sys::state_dir::COLLECTOR_FILE).exists()
    }

    fn send_test_mail(&self, address: &Address) -> Outcome {
        let send = TestMail { address: address.to_string(), send: true };
        let check_queue = TestMail { address: address.to_string(), send: false };
        let mut outcome = client::test_mail(self.config, &send)?;
        let deadline = Instant::now() + QUEUE_TIMEOUT;
        while outcome.queue == MailQueue::HoldsMail && Instant::now() < deadline {
            std::thread::sleep(Duration::from_secs(1));
            outcome = client::test_mail(self.config, &check_queue)?;
        }
        let result = match outcome.queue {
            MailQueue::NotUsed => "the SMTP server accepted it",
            MailQueue::Clear => "sendmail accepted it, and it has left the mail queue",
            MailQueue::CannotBeListed => "sendmail accepted it, but cannot list its queue",
            MailQueue::HoldsMail => bail!(
                "sendmail accepted the test mail, but mail to {address} is still in the queue on \
                 {} after {} s. Look at `mailq` and the mail agent's log there, or set \
                 `smtp` under [mail]",
                outcome.host,
                QUEUE_TIMEOUT.as_secs()
            ),
        };
        Ok(Some(format!(
            "the service on {} sent a test mail, and {result}. sgpu cannot see whether it arrives: \
             look in the mailbox of {address}",
            outcome.host
        )))
    }
}
