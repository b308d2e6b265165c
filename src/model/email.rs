//! An email that waits in the outbox.

/// A complete email, with its headers, to one address.
#[derive(Clone, Debug, PartialEq)]
pub struct Email {
    pub to: String,
    pub content: Vec<u8>,
}

impl Email {
    /// The start of a receipt. No email begins like this, because a header's name has no spaces.
    const QUEUED_ON: &str = "queued on ";

    /// Returns what the outbox keeps in place of an email that a host's sendmail has accepted.
    pub fn receipt(host: &str) -> Vec<u8> {
        format!("{}{host}", Self::QUEUED_ON).into_bytes()
    }

    /// Returns the host whose sendmail accepted the email, if the content is a receipt.
    pub fn queued_on(&self) -> Option<String> {
        let host = self.content.strip_prefix(Self::QUEUED_ON.as_bytes())?;
        Some(String::from_utf8_lossy(host).into_owned())
    }
}
