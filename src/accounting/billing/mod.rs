//! What GPU time costs.

mod pricing;
mod rates;

pub use pricing::{CostedUsage, Pricing};
pub use rates::{Purchase, Rates};
