//! The drivers for SQLite and PostgreSQL, and the conversion between values and rows.

pub mod db;
pub mod postgres;
pub mod row;
pub mod sqlite;
