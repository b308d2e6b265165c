//! Writes records, samples and sums, and keeps the caches in step with them.

pub mod actions;
mod budget_notices;
pub mod chunk;
mod days;
mod evidence;
mod faults;
pub mod imports;
pub mod ledger;
pub mod node;
mod notifications;
pub mod outbox;
mod queue_waits;
pub mod records;
pub mod redate;
pub mod rename;
pub mod report_schedule;
pub mod retention;
mod run_table;
pub mod samples;
mod stalls;
mod statement_schedule;
