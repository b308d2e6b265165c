//! A row that a node sent, and that the collector could not take.

use super::{RawJobId, UnixMs, number};

number! { RejectedId(i64) }

#[derive(Clone, Debug, PartialEq)]
pub struct RejectedRow {
    pub id: RejectedId,
    /// When it arrived.
    pub seen: UnixMs,
    pub cluster: String,
    pub node: String,
    /// What the row calls itself, such as `record` or `quarter`.
    pub kind: Option<String>,
    pub job: Option<RawJobId>,
    pub reason: String,
}
