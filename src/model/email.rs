//! An email that waits in the outbox.

/// A whole mail, to one address.
#[derive(Clone, Debug, PartialEq)]
pub struct Email {
    pub to: String,
    pub content: Vec<u8>,
}

impl Email {
    /// No mail begins like this, since a header's name has no spaces.
    const QUEUED_ON: &str = "queued on ";

    /// What the outbox keeps in place of a mail that a host's sendmail has accepted.
    pub fn receipt(host: &str) -> Vec<u8> {
        format!("{}{host}", Self::QUEUED_ON).into_bytes()
    }

    /// The host, if the content is such a receipt.
    pub fn queued_on(&self) -> Option<String> {
        let host = self.content.strip_prefix(Self::QUEUED_ON.as_bytes())?;
        Some(String::from_utf8_lossy(host).into_owned())
    }
}
