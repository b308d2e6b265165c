//! The messages of the `/v1/` routes. `tests/released/messages-1` has examples from the first
//! release.
//!
//! The model's records do not derive `Serialize`. Each has a type here, whose name ends in `V1`,
//! that defines its JSON form. So a change to the model does not compile until someone decides here
//! what older releases receive: give a new field `#[serde(default)]`, and a renamed field
//! `#[serde(rename)]`. Only ids, units, string enums and pairs such as `Span` are written as the
//! model defines them.
//!
//! The store keeps jobs, policy actions and a node's last status in the same JSON form.

mod accounts;
mod bill;
mod breakdown;
mod demand;
mod devices;
mod hardware;
mod health;
mod jobs;
mod queries;
mod replication;
mod report;
pub mod routes;
#[cfg(test)]
mod tests;
mod timeline;

use serde::{Deserialize, Serialize};

use crate::model::UnixMs;

/// The request of [`routes::RETIRE`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Retirement {
    pub node: String,
    pub cluster: Option<String>,
    pub at: UnixMs,
}

/// Makes serde write and read a type of the model in the form of its wire type.
/// <https://serde.rs/remote-derive.html> explains the `remote` attribute that most of those have.
macro_rules! encode {
    ($model:ty as $wire:ty) => {
        impl serde::Serialize for $model {
            fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                <$wire>::serialize(self, out)
            }
        }

        impl<'de> serde::Deserialize<'de> for $model {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                <$wire>::deserialize(input)
            }
        }
    };
}
use encode;
