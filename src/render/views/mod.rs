//! One file for each command: its columns, and how they are laid out.

pub mod budget;
pub mod compose;
pub mod containers;
pub mod demand;
pub mod doctor;
pub mod free;
pub mod gpus;
pub mod health;
pub mod history;
pub mod idle;
pub mod idle_replay;
pub mod job;
mod links;
pub mod nodes;
pub mod queue;
pub mod rejected;
pub mod timeline;
pub mod usage;
