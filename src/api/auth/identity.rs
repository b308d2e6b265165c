//! Who sends a request between hosts. Its `Authorization` header holds a claim, which names the
//! route and the body's digest, inside a MUNGE credential or signed with the shared key.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, bail, ensure};
use aws_lc_rs::{digest, hmac};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::munge::Munge;
use crate::config;
use crate::model::{BootMs, Millis, Uid, UnixMs};
use crate::sys::clock;

const LEAST_KEY_BYTES: usize = 32;
/// As MUNGE allows by default.
const MAX_SKEW: Millis = Millis::seconds(300);

#[derive(Serialize, Deserialize)]
struct Claims {
    route: String,
    digest: String,
    /// The local user for whom root's daemon vouches.
    user: Option<Uid>,
    time: UnixMs,
    nonce: String,
}

/// A sender whose header is good. The body has yet to be checked against it.
pub struct Sender {
    pub uid: Uid,
    digest: String,
}

impl Sender {
    pub fn has_signed(&self, body: &[u8]) -> bool {
        self.digest == digest_of(body)
    }
}

fn digest_of(body: &[u8]) -> String {
    BASE64_STANDARD.encode(digest::digest(&digest::SHA256, body))
}

/// The requests that would still be let in. They age by the monotonic clock, so that a step of the
/// wall clock lets none be replayed.
#[derive(Default)]
pub struct SeenRequests {
    marks: BTreeSet<u64>,
    by_age: VecDeque<(BootMs, u64)>,
}

impl SeenRequests {
    /// Gives false for one that was seen before.
    fn insert(&mut self, mark: u64, now: BootMs) -> bool {
        // A request may be dated up to `MOST_SKEW` ahead, and is good for as long again.
        let is_old = |(seen, _): &mut (BootMs, u64)| now - *seen > MAX_SKEW + MAX_SKEW;
        while let Some((_, old)) = self.by_age.pop_front_if(is_old) {
            self.marks.remove(&old);
        }
        let is_new = self.marks.insert(mark);
        if is_new {
            self.by_age.push_back((now, mark));
        }
        is_new
    }
}

pub enum Authenticator {
    Munge(Munge),
    Key {
        key: Box<hmac::Key>,
        /// What was signed earlier may have been seen by an earlier process.
        started: BootMs,
        seen: Mutex<SeenRequests>,
    },
}

impl Authenticator {
    pub fn new(settings: &config::Collector) -> Result<Self> {
        let Some(file) = &settings.key_file else {
            return Munge::load(settings.munge_socket.as_deref()).map(Self::Munge);
        };
        let key = config::read_secret(file)?;
        ensure!(
            key.len() >= LEAST_KEY_BYTES,
            "the key in {} is shorter than {LEAST_KEY_BYTES} bytes: make one with `head -c 48 /dev/urandom | base64`",
            file.display()
        );
        Ok(Self::Key {
            key: Box::new(hmac::Key::new(hmac::HMAC_SHA256, &key)),
            started: clock::boot(),
            seen: Mutex::default(),
        })
    }

    /// The header for one attempt: a retry needs a new one.
    pub fn sign(&self, route: &str, body: &[u8], user: Option<Uid>) -> Result<String> {
        let nonce = uuid::Uuid::new_v4().simple().to_string();
        let claim = Claims {
            route: route.to_owned(),
            digest: digest_of(body),
            user,
            time: clock::wall(),
            nonce,
        };
        let claim = serde_json::to_vec(&claim)?;
        Ok(match self {
            Self::Munge(munge) => format!("Munge {}", munge.encode(&claim)?),
            Self::Key { key, .. } => {
                format!(
                    "Key {} {}",
                    BASE64_STANDARD.encode(&claim),
                    BASE64_STANDARD.encode(hmac::sign(key, &claim))
                )
            }
        })
    }

    pub fn check(&self, route: &str, header: &str) -> Result<Sender> {
        let read = |claim: &[u8]| {
            serde_json::from_slice::<Claims>(claim).context("the credential was not made for sgpu")
        };
        let (signer, claim) = match (self, &header.split(' ').collect::<Vec<&str>>()[..]) {
            (Self::Munge(munge), ["Munge", credential]) => {
                let (signer, claim) = munge.decode(credential)?;
                (signer, read(&claim)?)
            }
            (Self::Key { key, started, seen }, ["Key", claim, tag]) => {
                let [claim, tag] =
                    [claim, tag].map(|text| BASE64_STANDARD.decode(text).unwrap_or_default());
                hmac::verify(key, &claim, &tag).map_err(|_| anyhow!("the request is signed with another key: copy the collector's `key_file` to this host"))?;
                let (claim, now) = (read(&claim)?, clock::wall());
                let lead = claim.time - now;
                let clocks = format!(
                    "by its clock, the sender is {:+.0} s off the collector",
                    lead.as_seconds()
                );
                ensure!(lead.0.abs() <= MAX_SKEW.0, "{clocks}: set both clocks right");
                ensure!(
                    claim.time >= now - (clock::boot() - *started) - Millis(1),
                    "the request is older than this collector, as a replay would be; {clocks}"
                );
                let mut seen = seen.lock().unwrap_or_else(PoisonError::into_inner);
                let mark =
                    tag.first_chunk().map(|bytes| u64::from_be_bytes(*bytes)).unwrap_or_default();
                ensure!(
                    seen.insert(mark, clock::boot()),
                    "the request is a replay of an earlier one"
                );
                (Uid::ROOT, claim)
            }
            (Self::Munge(_), _) => {
                bail!("this collector takes MUNGE credentials: ask with sgpu, and no `key_file`")
            }
            (Self::Key { .. }, _) => bail!(
                "this collector takes requests signed with its key: ask with sgpu, and set `key_file`"
            ),
        };
        ensure!(claim.route == route, "the credential was made for another request");
        ensure!(
            signer == Uid::ROOT || claim.user.is_none_or(|user| user == signer),
            "only root may ask for another user"
        );
        Ok(Sender { uid: claim.user.unwrap_or(signer), digest: claim.digest })
    }
}
