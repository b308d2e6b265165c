//! Writes mail, and sends it by SMTP or sendmail.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lettre::address::Envelope;
use lettre::message::header::ContentType;
use lettre::message::{Attachment, Mailbox, MultiPart, SinglePart};
use lettre::transport::smtp::authentication::Credentials;
use lettre::{Address, Message, SmtpTransport, Transport};

use crate::config::{self, Mail};
use crate::exec;
use crate::model::Letter;

const DEADLINE: Duration = Duration::from_secs(30);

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
    ) -> Result<Letter> {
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
        Ok(Letter { to: to.email.to_string(), content: message?.formatted() })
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
        ensure!(smtp.test_connection().context(fix)?, fix);
        Ok("the mail server answers".to_owned())
    }

    pub fn send(&self, letter: &Letter) -> Result<()> {
        if let Some(smtp) = &self.smtp {
            smtp.send_raw(
                &Envelope::new(Some(self.from.email.clone()), vec![letter.to.parse()?])?,
                &letter.content,
            )?;
            return Ok(());
        }
        let mut command = std::process::Command::new(&self.sendmail);
        command.args(["-i", "-f", self.from.email.as_ref(), "--", &letter.to]);
        Ok(exec::feed(command, letter.content.clone(), DEADLINE).map(drop)?)
    }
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
    }
    Ok(server.build())
}
