//! Rows that a node sent and that the collector could not store.

use super::{RawJobId, UnixMs, number};

number! {
    /// The database id of a [`RejectedRow`].
    RejectedId(i64)
}

/// A row that the collector has set aside, as `sgpu admin rejected` lists it.
#[derive(Clone, Debug, PartialEq)]
pub struct RejectedRow {
    pub id: RejectedId,
    /// The time at which the row arrived.
    pub seen: UnixMs,
    pub cluster: String,
    pub node: String,
    /// The kind of row that the message names, such as `record` or `quarter`.
    pub kind: Option<String>,
    pub job: Option<RawJobId>,
    pub reason: String,
}
