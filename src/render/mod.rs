//! Turns the answers of queries into text: tables, JSON, CSV, HTML, plots and metrics.
//!
//! A view lists its [`Column`]s once, and a [`Printer`] writes them in any format. Nothing here
//! reads a database or calls Slurm.

pub mod bill;
mod cell;
mod columns;
pub mod groups;
pub mod metrics;
mod printer;
pub mod report;
mod table;
pub mod tui;
mod units;
pub mod views;

pub use cell::{Cell, SortDirection, escape_control};
pub use columns::{Column, column, find, keys_where};
pub use printer::{Format, Printer, missing_records_warning};
pub use table::Layout;
pub use units::counted;
