//! Writes mail, and sends it by SMTP or sendmail. A password is only ever sent over TLS.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lettre::address::Envelope;
use lettre::message::header::ContentType;
use lettre::message::{Attachment, Mailbox, MultiPart, SinglePart};
use lettre::transport::smtp::authentication::Credentials;
use lettre::transport::smtp::client::{Tls, TlsParameters};
use lettre::{Address, Message, SmtpTransport, Transport};

use crate::config::{self, Mail};
use crate::model::email::Email;
use crate::model::words;
use crate::sys::exec::{self, ExecError};

const DEADLINE: Duration = Duration::from_secs(30);

words! {
    /// What the local mail agent's queue shows of the mail to one address.
    Queue {
        /// Mail goes straight to an SMTP server.
        NotUsed = "not_used",
        Clear = "clear",
        HoldsMail = "holds_mail",
        /// Agents that have no queue, such as msmtp, refuse to list one.
        CannotBeListed = "cannot_be_listed",
    }
}

pub struct Mailer {
    from: Mailbox,
    domain: String,
    smtp: Option<SmtpTransport>,
    sendmail: std::path::PathBuf,
}

impl Mailer {
    pub fn new(settings: &Mail) -> Result<Self> {
        let domain = settings.domain.clone().unwrap_or("localhost".to_owned());
        let from = settings.from.clone().unwrap_or(format!("sgpu@{domain}"));
        Ok(Self {
            from: from.parse().with_context(|| {
                format!("{from:?} is no address: correct `from` or `domain` under [mail]")
            })?,
            smtp: settings.smtp.as_deref().map(|url| smtp(url, settings)).transpose()?,
            sendmail: settings.sendmail.clone().unwrap_or("/usr/sbin/sendmail".into()),
            domain,
        })
    }

    pub fn address_of(&self, user: &str) -> Result<Mailbox> {
        // Some sites' user names are addresses.
        let address =
            if user.contains('@') { user.parse() } else { Address::new(user, &self.domain) };
        Ok(address.with_context(|| format!("{user:?} makes no mail address"))?.into())
    }

    /// `files` are each a name, a type and a text. Each recipient gets a letter of their own, so
    /// that a bad address holds up no other.
    pub fn write(
        &self,
        to: &Mailbox,
        subject: &str,
        text: &str,
        files: &[(&str, &str, &str)],
    ) -> Result<Email> {
        let head = Message::builder()
            .from(self.from.clone())
            .to(to.clone())
            .subject(subject.replace(char::is_control, " "))
            .message_id(None);
        let mut parts = MultiPart::mixed().singlepart(SinglePart::plain(text.to_owned()));
        for (name, kind, content) in files {
            let kind = ContentType::parse(&format!("{kind}; charset=utf-8"))?;
            parts = parts
                .singlepart(Attachment::new((*name).to_owned()).body((*content).to_owned(), kind));
        }
        let message = if files.is_empty() {
            head.singlepart(SinglePart::plain(text.to_owned()))
        } else {
            head.multipart(parts)
        };
        Ok(Email { to: to.email.to_string(), content: message?.formatted() })
    }

    /// Says how mail would go, without sending any.
    pub fn check(&self) -> Result<String> {
        let Some(smtp) = &self.smtp else {
            ensure!(
                self.sendmail.is_file(),
                "there is no {}: install a mail agent, or set `smtp` under [mail]",
                self.sendmail.display()
            );
            return Ok(format!("it goes to {}", self.sendmail.display()));
        };
        let fix = "the mail server cannot be used: correct `smtp`, `user` or `password_file` under [mail]";
        ensure!(smtp.test_connection().map_err(explain_smtp).context(fix)?, fix);
        Ok("the mail server answers".to_owned())
    }

    pub fn send(&self, email: &Email) -> Result<()> {
        if let Some(smtp) = &self.smtp {
            let envelope = Envelope::new(Some(self.from.email.clone()), vec![email.to.parse()?])?;
            smtp.send_raw(&envelope, &email.content).map_err(explain_smtp)?;
            return Ok(());
        }
        let mut command = std::process::Command::new(&self.sendmail);
        command.args(["-i", "-f", self.from.email.as_ref(), "--", &email.to]);
        Ok(exec::feed(command, email.content.clone(), DEADLINE).map(drop)?)
    }

    pub fn uses_smtp(&self) -> bool {
        self.smtp.is_some()
    }

    /// sendmail exits with 0 as soon as a mail is in its queue, even if it can never deliver it.
    pub fn look_in_queue(&self, recipient: &str) -> Result<Queue> {
        let mut command = std::process::Command::new(&self.sendmail);
        command.arg("-bp");
        match exec::run(command, DEADLINE) {
            Ok(listing) if lists_address(&listing, recipient) => Ok(Queue::HoldsMail),
            Ok(_) => Ok(Queue::Clear),
            Err(ExecError::Failed { message, .. }) if !has_hidden_queue(&message) => {
                Ok(Queue::CannotBeListed)
            }
            Err(error) => Err(error).context("cannot look in the mail queue"),
        }
    }
}

/// True of Exim's refusal to show its queue to an ordinary user, and of a Postfix that is stopped.
fn has_hidden_queue(error: &str) -> bool {
    let error = error.to_lowercase();
    ["permission denied", "mail system is down"].iter().any(|words| error.contains(words))
}

/// Each mail agent has its own layout, but all print a recipient as one word.
fn lists_address(listing: &str, address: &str) -> bool {
    listing
        .split(|c: char| c.is_whitespace() || "<>|,".contains(c))
        .any(|word| word.eq_ignore_ascii_case(address))
}

fn explain_smtp(error: lettre::transport::smtp::Error) -> anyhow::Error {
    // The library has no error kind for this.
    if error.to_string().contains("STARTTLS is not supported") {
        return anyhow::anyhow!(
            "the mail server offers no STARTTLS, which `tls=required` and every login need. \
             Use smtps://, or a server that takes this host's mail without a login"
        );
    }
    error.into()
}

fn smtp(url: &str, settings: &Mail) -> Result<SmtpTransport> {
    ensure!(
        !url.contains('@'),
        "everyone can read the config: give the mail server's login as `user` and `password_file`"
    );
    let forms = "`smtp` must read smtp://HOST:25, smtp://HOST:587?tls=required or smtps://HOST";
    let mut server = SmtpTransport::from_url(url).context(forms)?.timeout(Some(DEADLINE));
    if let Some((user, file)) = settings.user.clone().zip(settings.password_file.as_deref()) {
        server = server
            .credentials(Credentials::new(user, String::from_utf8(config::read_secret(file)?)?));
        // This also overrides `tls=opportunistic`, which falls back to clear text.
        let url = reqwest::Url::parse(url).context(forms)?;
        if url.scheme() == "smtp" {
            let host = url.host_str().context(forms)?;
            server = server.tls(Tls::Required(TlsParameters::new(host.to_owned())?));
        }
    }
    Ok(server.build())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recipient_is_found_in_the_queue_of_each_mail_agent() {
        let exim =
            " 2m   612 1vYx2a-000000001Qk-0a3F <sgpu@lab.test>\n          alice@lab.test\n\n";
        let postfix = "-Queue ID-  --Size-- ----Arrival Time---- -Sender/Recipient-------\n\
            4F2A81C03B*     612 Sat Mar  7 09:00:01  sgpu@lab.test\n                Alice@lab.test\n";
        let sendmail = "52790Ab1 612 Sat Mar  7 09:00 <sgpu@lab.test>\n\t\t\t<alice@lab.test>\n";
        for listing in [exim, postfix, sendmail] {
            assert!(lists_address(listing, "alice@lab.test"), "{listing}");
            assert!(!lists_address(listing, "ice@lab.test"), "{listing}");
        }
    }
}
