//! The places to which notifications go, and how one message gets to each.

use std::sync::Arc;

use anyhow::Result;
use lettre::message::Mailbox;

use super::command;
use super::event::Event;
use crate::config::{Config, Notify, NotifyCommand};
use crate::mail::Mailer;
use crate::model::Millis;
use crate::model::notification::DestinationName;

/// A mail server has 30 s for each of its answers.
const MAX_MAIL_TIME: Millis = Millis::seconds(180);
/// The time that is allowed for storing that a command has succeeded.
const MAX_STORING_TIME: Millis = Millis::seconds(30);

pub enum Destination {
    Command {
        command: NotifyCommand,
        timeout: Millis,
    },
    /// A mail counts as sent once the SMTP server or sendmail has accepted it.
    Mail {
        to: Mailbox,
        mailer: Arc<Mailer>,
    },
}

impl Destination {
    pub fn all(config: &Config) -> Result<Vec<Self>> {
        let Notify { command, mail_to, timeout, .. } = &config.notify;
        let mailer = Arc::new(Mailer::new(&config.mail)?);
        let command = command.clone().map(|command| Self::Command { command, timeout: *timeout });
        let mut all = Vec::from_iter(command);
        for to in mail_to {
            let mail = Self::Mail { to: to.clone(), mailer: Arc::clone(&mailer) };
            if all.iter().all(|earlier| earlier.name() != mail.name()) {
                all.push(mail);
            }
        }
        Ok(all)
    }

    /// The command's name leaves out its path, so that events still arrive if that is corrected.
    pub fn name(&self) -> DestinationName {
        DestinationName(match self {
            Self::Command { .. } => "command".to_owned(),
            Self::Mail { to, .. } => format!("mail to {}", to.email),
        })
    }

    /// The longest that sending one message should take.
    pub fn lease(&self) -> Millis {
        match self {
            Self::Command { timeout, .. } => *timeout + MAX_STORING_TIME,
            Self::Mail { .. } => MAX_MAIL_TIME,
        }
    }

    pub fn send(&self, event: &Event) -> Result<()> {
        match self {
            Self::Command { command, timeout } => {
                command::run(command, &serde_json::to_string(event)?, *timeout)
            }
            Self::Mail { to, mailer } => {
                let subject = format!("sgpu: {}", event.summary);
                mailer.send(&mailer.write(to, &subject, &format!("{}\n", event.text), &[])?)
            }
        }
    }
}
