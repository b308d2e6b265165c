//! What GPU time costs.

mod rates;

pub use rates::{Purchase, Rates};
