//! Writes emails, and sends them by SMTP or sendmail. A password is only ever sent over TLS.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use lettre::address::Envelope;
use lettre::message::header::ContentType;
use lettre::message::{Attachment, Mailbox, MessageBuilder, MultiPart, SinglePart};
use lettre::transport::smtp::authentication::Credentials;
use lettre::transport::smtp::client::{Tls, TlsParameters};
use lettre::{Address, Message, SmtpTransport, Transport};

use crate::config::{self, Mail};
use crate::model::email::Email;
use crate::model::words;
use crate::sys::exec::{self, ExecError};

const TIMEOUT: Duration = Duration::from_secs(30);

words! {
    /// What the local mail agent's queue shows of the mail to one address.
    MailQueue {
        /// Mail goes straight to an SMTP server.
        NotUsed = "not_used",
        Clear = "clear",
        HoldsMail = "holds_mail",
        /// Agents that have no queue, such as msmtp, refuse to list one.
        CannotBeListed = "cannot_be_listed",
    }
}

pub struct EmailAttachment<'a> {
    pub name: String,
    /// A MIME type of text, such as `text/csv`.
    pub content_type: &'a str,
    pub content: &'a str,
}

struct SmtpServer {
    /// The `smtp` setting without its options, for messages.
    name: String,
    transport: SmtpTransport,
}

pub struct Mailer {
    from: Mailbox,
    domain: String,
    smtp: Option<SmtpServer>,
    sendmail: std::path::PathBuf,
}

impl Mailer {
    pub fn new(settings: &Mail) -> Result<Self> {
        let domain = settings.domain.clone().unwrap_or("localhost".to_owned());
        let from = settings.from.clone().unwrap_or(format!("sgpu@{domain}"));
        Ok(Self {
            from: from.parse().with_context(|| {
                format!(
                    "{from:?} is not a valid email address: correct `from` or `domain` under [mail]"
                )
            })?,
            smtp: settings.smtp.as_deref().map(|url| smtp_server(url, settings)).transpose()?,
            sendmail: settings.sendmail.clone().unwrap_or("/usr/sbin/sendmail".into()),
            domain,
        })
    }

    pub fn address_of(&self, user: &str) -> Result<Mailbox> {
        // Some sites' user names are addresses.
        let address =
            if user.contains('@') { user.parse() } else { Address::new(user, &self.domain) };
        Ok(address
            .with_context(|| format!("cannot make an email address from the user name {user:?}"))?
            .into())
    }

    /// Writes an email to one recipient. Each recipient gets a separate email, so that one bad
    /// address does not delay the others.
    pub fn write(
        &self,
        to: &Mailbox,
        subject: &str,
        text: &str,
        attachments: &[EmailAttachment],
    ) -> Result<Email> {
        let text = SinglePart::plain(text.to_owned());
        if attachments.is_empty() {
            return Ok(email(to, self.headers(to, subject).singlepart(text)?));
        }
        let parts = attach(MultiPart::mixed().singlepart(text), attachments)?;
        Ok(email(to, self.headers(to, subject).multipart(parts)?))
    }

    /// Writes an email whose body is both text and HTML. A mail client shows one of the two.
    pub fn write_html(
        &self,
        to: &Mailbox,
        subject: &str,
        text: &str,
        html: &str,
        attachments: &[EmailAttachment],
    ) -> Result<Email> {
        let mut parts = MultiPart::alternative_plain_html(text.to_owned(), html.to_owned());
        if !attachments.is_empty() {
            parts = attach(MultiPart::mixed().multipart(parts), attachments)?;
        }
        Ok(email(to, self.headers(to, subject).multipart(parts)?))
    }

    fn headers(&self, to: &Mailbox, subject: &str) -> MessageBuilder {
        Message::builder()
            .from(self.from.clone())
            .to(to.clone())
            // A subject can hold a job's name, and a line break in it must not start a new header.
            .subject(subject.replace(char::is_control, " "))
            .message_id(None)
    }

    /// Says how emails would be sent, without sending any.
    pub fn check(&self) -> Result<String> {
        let Some(smtp) = &self.smtp else {
            ensure!(
                self.sendmail.is_file(),
                "there is no {}: install a mail agent, or set `smtp` under [mail]",
                self.sendmail.display()
            );
            return Ok(format!("emails are handed to {}", self.sendmail.display()));
        };
        ensure!(
            smtp.transport.test_connection().map_err(|error| smtp.explain(&error))?,
            "the mail server {} stopped answering after its greeting. Check `smtp` under [mail]",
            smtp.name
        );
        Ok(format!("the mail server {} answers", smtp.name))
    }

    pub fn send(&self, email: &Email) -> Result<()> {
        if let Some(smtp) = &self.smtp {
            let envelope = Envelope::new(Some(self.from.email.clone()), vec![email.to.parse()?])?;
            smtp.transport
                .send_raw(&envelope, &email.content)
                .map_err(|error| smtp.explain(&error))?;
            return Ok(());
        }
        let mut command = std::process::Command::new(&self.sendmail);
        command.args(["-i", "-f", self.from.email.as_ref(), "--", &email.to]);
        exec::feed(command, email.content.clone(), TIMEOUT).map_err(|error| {
            let advice = match error {
                ExecError::Start { .. } => "Install a mail agent",
                _ => "Look at the mail agent's log",
            };
            anyhow!("{error}. {advice}, or set `smtp` under [mail]")
        })?;
        Ok(())
    }

    pub fn uses_smtp(&self) -> bool {
        self.smtp.is_some()
    }

    /// Checks sendmail's queue for a recipient. This is needed because sendmail exits with 0 as
    /// soon as an email is in its queue, even if it can never deliver it.
    pub fn check_queue(&self, recipient: &str) -> Result<MailQueue> {
        let mut command = std::process::Command::new(&self.sendmail);
        command.arg("-bp");
        match exec::run(command, TIMEOUT) {
            Ok(listing) if lists_address(&listing, recipient) => Ok(MailQueue::HoldsMail),
            Ok(_) => Ok(MailQueue::Clear),
            Err(ExecError::Failed { message, .. }) if !has_hidden_queue(&message) => {
                Ok(MailQueue::CannotBeListed)
            }
            Err(error) => Err(error).context("cannot look in the mail queue"),
        }
    }
}

fn email(to: &Mailbox, message: Message) -> Email {
    Email { to: to.email.to_string(), content: message.formatted() }
}

fn attach(mut parts: MultiPart, attachments: &[EmailAttachment]) -> Result<MultiPart> {
    for attachment in attachments {
        let content_type =
            ContentType::parse(&format!("{}; charset=utf-8", attachment.content_type))?;
        let part = Attachment::new(attachment.name.clone())
            .body(attachment.content.to_owned(), content_type);
        parts = parts.singlepart(part);
    }
    Ok(parts)
}

/// True if the error means that a queue exists but cannot be seen. Exim refuses to show its queue
/// to an ordinary user, and Postfix cannot show it while it is stopped.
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

impl SmtpServer {
    /// The library's error has its cause in its own text, so it is quoted and not kept as a source.
    fn explain(&self, error: &lettre::transport::smtp::Error) -> anyhow::Error {
        let name = &self.name;
        // The library has no error kind for this.
        if error.to_string().contains("STARTTLS is not supported") {
            anyhow!(
                "the mail server {name} offers no STARTTLS, which `tls=required` and every login \
                 need. Use smtps://, or a server that takes this host's mail without a login"
            )
        } else if error.status().is_some() {
            anyhow!(
                "the mail server {name} answered with a {error}. Check the recipient's address, \
                 and `from`, `user` and `password_file` under [mail]"
            )
        } else {
            anyhow!(
                "cannot use the mail server {name}: {error}. Check that it is running, or correct \
                 `smtp` under [mail]"
            )
        }
    }
}

fn smtp_server(url: &str, settings: &Mail) -> Result<SmtpServer> {
    ensure!(
        !url.contains('@'),
        "`smtp` under [mail] contains a login, but everyone can read the config: \
         give the mail server's login as `user` and `password_file`"
    );
    let usage = "`smtp` must have the form \
                 smtp://HOST:25, smtp://HOST:587?tls=required or smtps://HOST";
    let mut server = SmtpTransport::from_url(url).context(usage)?.timeout(Some(TIMEOUT));
    if let Some((user, file)) = settings.user.clone().zip(settings.password_file.as_deref()) {
        server = server
            .credentials(Credentials::new(user, String::from_utf8(config::read_secret(file)?)?));
        // This also overrides `tls=opportunistic`, which falls back to clear text.
        let url = reqwest::Url::parse(url).context(usage)?;
        if url.scheme() == "smtp" {
            let host = url.host_str().context(usage)?;
            server = server.tls(Tls::Required(TlsParameters::new(host.to_owned())?));
        }
    }
    let name = url.split_once('?').map_or(url, |(name, _)| name).to_owned();
    Ok(SmtpServer { name, transport: server.build() })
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
