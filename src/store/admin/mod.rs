//! Checks, backups and repairs of a whole store.

pub mod check;
pub mod clock_damage;
pub mod copy;
pub mod damage;
pub mod rescue;
