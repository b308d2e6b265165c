//! Reservations, as `scontrol` lists them.

use std::io::Read;

use anyhow::Result;

use super::client::Request;
use super::{hostlist, text};
use crate::model::Span;

#[derive(Clone, Debug, PartialEq)]
pub struct Reservation {
    pub name: String,
    pub span: Span,
    pub nodes: Vec<String>,
    /// Those whom it names. It may admit others too, by account or group.
    pub users: Vec<String>,
}

pub(super) fn request() -> Request {
    Request::plain("scontrol", &["--oneliner", "show", "reservation"])
}

pub(super) fn read(_: &Request, output: &mut dyn Read) -> Result<Vec<Reservation>> {
    let mut bytes = Vec::new();
    output.read_to_end(&mut bytes)?;
    let reservation = |line: &str| {
        let get = |key: &str| {
            line.split(' ').find_map(|pair| text::word(pair.strip_prefix(key)?.strip_prefix('=')?))
        };
        Some(Reservation {
            name: get("ReservationName")?,
            span: Span::new(text::instant(&get("StartTime")?)?, text::instant(&get("EndTime")?)?),
            nodes: hostlist::expand(&get("Nodes")?).ok()?,
            users: get("Users")
                .iter()
                .flat_map(|list| list.split(','))
                .map(str::to_owned)
                .collect(),
        })
    };
    Ok(String::from_utf8_lossy(&bytes).lines().filter_map(reservation).collect())
}
