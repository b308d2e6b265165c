//! The settings under `[notify]`.

use std::path::PathBuf;

use lettre::message::Mailbox;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::policy::addresses;
use super::values::{one_or_list, seconds_between};
use crate::model::Millis;
use crate::model::notification::Topic;

/// docs/notify.md describes each key.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Notify {
    pub command: Option<NotifyCommand>,
    #[serde(deserialize_with = "addresses")]
    pub mail_to: Vec<Mailbox>,
    #[serde(deserialize_with = "topics")]
    pub topics: Vec<Topic>,
    /// How often to look for something to send.
    #[serde(deserialize_with = "seconds_between::<_, 1, 600>")]
    pub interval: Millis,
    /// How long a problem must stay away before it is announced as cleared.
    #[serde(deserialize_with = "seconds_between::<_, 1, 86_400>")]
    pub clear_after: Millis,
    /// The time between messages, once the first few have been sent at once.
    #[serde(deserialize_with = "seconds_between::<_, 1, 86_400>")]
    pub min_gap: Millis,
    /// The command is killed after this time.
    #[serde(deserialize_with = "seconds_between::<_, 1, 600>")]
    pub timeout: Millis,
}

impl Default for Notify {
    fn default() -> Self {
        Self {
            command: None,
            mail_to: Vec::new(),
            topics: Topic::ALL.to_vec(),
            interval: Millis::seconds(10),
            clear_after: Millis::seconds(300),
            min_gap: Millis::seconds(120),
            timeout: Millis::seconds(20),
        }
    }
}

impl Notify {
    pub fn is_on(&self) -> bool {
        self.command.is_some() || !self.mail_to.is_empty()
    }
}

/// A program and its fixed arguments. No shell reads them.
#[derive(Clone, Debug, PartialEq)]
pub struct NotifyCommand {
    pub program: PathBuf,
    pub arguments: Vec<String>,
}

impl<'de> Deserialize<'de> for NotifyCommand {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let given = toml::Value::deserialize(input)?;
        let is_shell_line = given.as_str().is_some_and(|text| text.contains(char::is_whitespace));
        let words = one_or_list(&given, |word| word.as_str().map(str::to_owned));
        match words.as_deref() {
            Some([program, arguments @ ..]) if program.starts_with('/') && !is_shell_line => {
                Ok(Self { program: program.into(), arguments: arguments.to_vec() })
            }
            _ => Err(D::Error::custom(
                "sgpu runs this command without a shell: give a program's full path, or a list of \
                 that path and its arguments, such as [\"/usr/bin/logger\", \"-t\", \"sgpu\"]",
            )),
        }
    }
}

fn topics<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Topic>, D::Error> {
    let read = |value: &toml::Value| Topic::from_word(value.as_str()?);
    one_or_list(&toml::Value::deserialize(input)?, read).ok_or_else(|| {
        let words: Vec<&str> = Topic::ALL.iter().map(|topic| topic.word()).collect();
        D::Error::custom(format!("there is no such topic: choose from {words:?}"))
    })
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    #[test]
    fn a_wrong_setting_says_what_to_write() {
        for (line, fix) in [
            ("command = 'to-chat'", "full path"),
            ("command = '/usr/bin/logger -t sgpu'", "without a shell"),
            ("command = []", "full path"),
            ("command = ['/usr/bin/logger', 3]", "a list of"),
            ("mail_to = 'ops'", "not an email address"),
            ("topics = ['stalls']", r#"["problems", "stalled", "idle"]"#),
            ("min_gap = '0s'", "out of range"),
        ] {
            let error = Config::parse(&format!("[notify]\n{line}")).unwrap_err();
            assert!(error.starts_with("line 2: ") && error.contains(fix), "{error}");
        }
    }
}
