//! Writes records, samples and sums, and keeps the caches in step with them.

pub mod chunk;
pub mod imports;
pub mod ledger;
pub mod node;
pub mod outbox;
pub mod records;
pub mod redate;
pub mod rename;
pub mod retention;
pub mod samples;
