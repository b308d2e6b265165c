//! Authenticates requests between hosts. The `Authorization` header holds claims, which name the
//! route and the digest of the body. The claims are inside a MUNGE credential, or are signed with
//! the shared key.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::{digest, hmac};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::munge::Munge;
use crate::config;
use crate::model::{BootMs, Millis, Uid, UnixMs};
use crate::sys::clock;

const MIN_KEY_BYTES: usize = 32;
/// The largest difference between two hosts' clocks that is accepted. It equals MUNGE's default.
const MAX_SKEW: Millis = Millis::seconds(300);

/// What the sender of a request signs.
#[derive(Serialize, Deserialize)]
struct Claims {
    route: String,
    digest: String,
    /// The local user on whose behalf root's daemon sends the request.
    user: Option<Uid>,
    time: UnixMs,
    nonce: String,
}

impl Claims {
    fn parse(json: &[u8]) -> Result<Self> {
        serde_json::from_slice(json).context("the credential was not made for sgpu")
    }
}

/// A sender whose header has been verified. The body must still be checked with `has_signed`.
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

/// The recent requests whose signatures are still valid. They expire by the monotonic clock, so
/// that a step of the wall clock does not allow a replay.
#[derive(Default)]
pub struct SeenRequests {
    fingerprints: BTreeSet<u64>,
    by_age: VecDeque<(BootMs, u64)>,
}

impl SeenRequests {
    /// Remembers a request. Returns false if it was seen before.
    fn insert(&mut self, fingerprint: u64, now: BootMs) -> bool {
        // A request may be dated up to `MAX_SKEW` ahead, and stays valid for `MAX_SKEW` after that.
        let is_old = |(seen, _): &mut (BootMs, u64)| now - *seen > MAX_SKEW + MAX_SKEW;
        while let Some((_, old)) = self.by_age.pop_front_if(is_old) {
            self.fingerprints.remove(&old);
        }
        let is_new = self.fingerprints.insert(fingerprint);
        if is_new {
            self.by_age.push_back((now, fingerprint));
        }
        is_new
    }
}

/// Signs and verifies requests, with MUNGE or with the shared key.
pub enum Authenticator {
    Munge(Munge),
    Key {
        key: Box<hmac::Key>,
        /// The start of this process. A request that was signed earlier is refused, because an
        /// earlier process may have seen it.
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
            key.len() >= MIN_KEY_BYTES,
            "the key in {} is shorter than {MIN_KEY_BYTES} bytes: make one with \
             `head -c 48 /dev/urandom | base64`",
            file.display()
        );
        Ok(Self::Key {
            key: Box::new(hmac::Key::new(hmac::HMAC_SHA256, &key)),
            started: clock::boot(),
            seen: Mutex::default(),
        })
    }

    /// Returns the `Authorization` header for one attempt. A retry needs a new header.
    pub fn sign(&self, route: &str, body: &[u8], user: Option<Uid>) -> Result<String> {
        let nonce = uuid::Uuid::new_v4().simple().to_string();
        let claims = Claims {
            route: route.to_owned(),
            digest: digest_of(body),
            user,
            time: clock::wall(),
            nonce,
        };
        let claims = serde_json::to_vec(&claims)?;
        Ok(match self {
            Self::Munge(munge) => format!("Munge {}", munge.encode(&claims)?),
            Self::Key { key, .. } => {
                format!(
                    "Key {} {}",
                    BASE64_STANDARD.encode(&claims),
                    BASE64_STANDARD.encode(hmac::sign(key, &claims))
                )
            }
        })
    }

    /// Verifies an `Authorization` header for a route, and returns who sent it.
    pub fn check(&self, route: &str, header: &str) -> Result<Sender> {
        let (signer, claims) = match (self, &header.split(' ').collect::<Vec<&str>>()[..]) {
            (Self::Munge(munge), ["Munge", credential]) => {
                let (signer, payload) = munge.decode(credential)?;
                (signer, Claims::parse(&payload)?)
            }
            (Self::Key { key, started, seen }, ["Key", payload, tag]) => {
                // Text that is not base64 becomes empty, and then fails the signature check.
                let [payload, tag] =
                    [payload, tag].map(|text| BASE64_STANDARD.decode(text).unwrap_or_default());
                ensure!(
                    hmac::verify(key, &payload, &tag).is_ok(),
                    "the request is signed with another key: copy the collector's `key_file` to \
                     this host"
                );
                let claims = Claims::parse(&payload)?;
                check_time(claims.time, *started)?;
                check_not_replayed(&tag, seen)?;
                // Only root can read the key.
                (Uid::ROOT, claims)
            }
            (Self::Munge(_), _) => bail!(
                "this collector takes MUNGE credentials, and the request has none: use the sgpu \
                 command, and remove `key_file` under [collector] on this host"
            ),
            (Self::Key { .. }, _) => bail!(
                "this collector takes requests signed with its key, and this one is not: use the \
                 sgpu command, and set `key_file` under [collector] on this host"
            ),
        };
        ensure!(claims.route == route, "the credential was made for another request");
        ensure!(
            signer == Uid::ROOT || claims.user.is_none_or(|user| user == signer),
            "only root may ask for another user"
        );
        Ok(Sender { uid: claims.user.unwrap_or(signer), digest: claims.digest })
    }
}

/// Fails if a request was signed too far from the present, or before this process started.
fn check_time(signed_at: UnixMs, started: BootMs) -> Result<()> {
    let now = clock::wall();
    let skew = signed_at - now;
    let skew_text = format!("the sender's clock is {} the collector's", skew.to_lead_text());
    ensure!(skew.abs() <= MAX_SKEW, "{skew_text}: set both clocks to the right time with NTP");
    let uptime = clock::boot() - started;
    ensure!(
        signed_at >= now - uptime - Millis(1),
        "the request is older than this collector, as a replay would be; {skew_text}"
    );
    Ok(())
}

fn check_not_replayed(tag: &[u8], seen: &Mutex<SeenRequests>) -> Result<()> {
    let fingerprint = tag.first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes));
    let mut seen = seen.lock().unwrap_or_else(PoisonError::into_inner);
    ensure!(seen.insert(fingerprint, clock::boot()), "the request is a replay of an earlier one");
    Ok(())
}
