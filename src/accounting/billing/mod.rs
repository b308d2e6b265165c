//! What GPU time costs: the rates, and the lines of a bill. docs/billing.md has the rules.

mod items;
mod lines;
mod pricing;
mod rates;
mod settings_check;

pub use items::Item;
pub use lines::{Line, Total, bill_query, lines};
pub use pricing::{CostedUsage, Pricing};
pub use rates::{Purchase, Rates};
pub use settings_check::{names_query, overridden_rules, unknown_names};
