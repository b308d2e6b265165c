//! The settings under `[billing]`: rates, budgets, and who gets the monthly statements.

use std::collections::BTreeMap;

use chrono::{Datelike, NaiveDate};
use lettre::message::Mailbox;
use rust_decimal::Decimal;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::budget::{Budget, BudgetThresholds};
use super::policy::{Recipients, addresses};
use super::values::one_or_list;
use crate::model::Price;
use crate::model::accounts::AccountDepth;

/// These two limits keep a price within the 15 digits that a TOML number holds exactly.
const PRICE_LIMIT: i64 = 1_000_000_000;
const MAX_PRICE_DECIMALS: u32 = 6;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Billing {
    /// Use [`Config::currency`](super::Config::currency), which also knows the default.
    pub(super) currency: Option<String>,
    /// The last rule that matches wins.
    pub rates: Vec<RateRule>,
    pub budgets: Vec<Budget>,
    pub budget_thresholds: BudgetThresholds,
    /// The name and address of the site, for the head of each statement.
    pub issuer: Option<String>,
    /// The recipients of each month's whole bill.
    #[serde(deserialize_with = "addresses")]
    pub mail_to: Vec<Mailbox>,
    /// The recipients of each account's monthly statement.
    pub accounts: BTreeMap<String, Recipients>,
    /// If set, the mailed bills count sub-accounts as their parent at this depth.
    pub roll_up: Option<AccountDepth>,
}

/// One entry of `[[billing.rates]]`. A list of names that is empty matches everything.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RateRule {
    #[serde(default, rename = "type", deserialize_with = "names")]
    pub gpu_types: Vec<String>,
    #[serde(default, rename = "partition", deserialize_with = "names")]
    pub partitions: Vec<String>,
    #[serde(default, deserialize_with = "names")]
    pub qos: Vec<String>,
    #[serde(default, rename = "account", deserialize_with = "names")]
    pub accounts: Vec<String>,
    /// The rule applies from the midnight that begins this day.
    #[serde(default, deserialize_with = "optional_date")]
    pub from: Option<NaiveDate>,
    #[serde(deserialize_with = "price")]
    pub per_gpu_hour: Price,
}

fn names<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let read = |value: &toml::Value| {
        let name = value.as_str()?.trim();
        (!name.is_empty() && !name.contains(',')).then(|| name.to_owned())
    };
    let names = one_or_list(&toml::Value::deserialize(input)?, read);
    names.filter(|names| !names.is_empty()).ok_or_else(|| {
        D::Error::custom(
            "give one name in quotes, or a list such as [\"a\", \"b\"]. To match every name, \
             leave this line out",
        )
    })
}

/// Reads a day, with or without quotes.
pub(super) fn date<'de, D: Deserializer<'de>>(input: D) -> Result<NaiveDate, D::Error> {
    let text = match toml::Value::deserialize(input)? {
        toml::Value::String(text) => text,
        toml::Value::Datetime(date) => date.to_string(),
        _ => String::new(),
    };
    let day = NaiveDate::parse_from_str(text.trim(), "%Y-%m-%d").ok();
    day.filter(|day| (1970..=9999).contains(&day.year())).ok_or_else(|| {
        D::Error::custom(
            "cannot read this as a day: write the year, the month and the day, with no time of \
             day, such as \"2026-11-15\"",
        )
    })
}

fn optional_date<'de, D: Deserializer<'de>>(input: D) -> Result<Option<NaiveDate>, D::Error> {
    date(input).map(Some)
}

fn price<'de, D: Deserializer<'de>>(input: D) -> Result<Price, D::Error> {
    let price = match toml::Value::deserialize(input)? {
        toml::Value::Float(number) => Price::from_setting(number),
        toml::Value::Integer(number) => Price::parse(&number.to_string()),
        toml::Value::String(text) => Price::parse(text.trim()),
        _ => None,
    };
    let is_within_limits = |price: &Price| {
        let number = price.per_gpu_hour();
        number < Decimal::from(PRICE_LIMIT) && number.scale() <= MAX_PRICE_DECIMALS
    };
    price.filter(is_within_limits).ok_or_else(|| {
        D::Error::custom(format!(
            "cannot use this as a price: write a number such as 2.50, with no currency. It must \
             be 0 or more, below {PRICE_LIMIT}, and have at most {MAX_PRICE_DECIMALS} decimals"
        ))
    })
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    #[test]
    fn a_price_is_the_decimal_that_was_written() {
        for (written, expected) in [
            ("2.5", "2.50"),
            ("3", "3.00"),
            ("'0.1'", "0.10"),
            ("1e-6", "0.000001"),
            ("-0.0", "0.00"),
            ("999_999_999.999999", "999999999.999999"),
        ] {
            let text = format!("[[billing.rates]]\nfrom = 2026-11-15\nper_gpu_hour = {written}");
            let rule = Config::parse(&text).unwrap().billing.rates.remove(0);
            assert_eq!(rule.per_gpu_hour.per_gpu_hour().to_string(), expected);
            assert_eq!(rule.from, "2026-11-15".parse().ok());
        }
    }

    #[test]
    fn a_wrong_rate_or_budget_names_its_line_and_the_fix() {
        let budget = "account = 'a'\ngpu_hours = 1\nfrom = 2026-10-01\nuntil = 2026-10-01";
        for (table, entry, line, fix) in [
            ("rates", "per_gpu_hour = -1", 2, "0 or more"),
            ("rates", "per_gpu_hour = nan", 2, "such as 2.50"),
            ("rates", "per_gpu_hour = '2,50'", 2, "such as 2.50"),
            ("rates", "per_gpu_hour = 0.1234567", 2, "at most 6 decimals"),
            ("rates", "per_gpu_hour = 1\nfrom = '11/12/26'", 3, "2026-11-15"),
            ("rates", "per_gpu_hour = 1\nfrom = 2026-11-15T12:00:00", 3, "no time of day"),
            ("rates", "per_gpu_hour = 1\ntype = 'a100,h100'", 3, "a list such as"),
            ("rates", "per_gpu_hour = 1\naccount = []", 3, "leave this line out"),
            ("rates", "per_gpu_hour = 1\nmodel = 'h100'", 3, "`type`"),
            ("rates", "type = 'h100'", 1, "per_gpu_hour"),
            ("budgets", "gpu_hours = '20k'", 2, "such as 20000"),
            ("budgets", budget, 1, "the day after its last day"),
        ] {
            let error = Config::parse(&format!("[[billing.{table}]]\n{entry}")).unwrap_err();
            assert!(error.starts_with(&format!("line {line}: ")), "{error}");
            assert!(error.contains(fix), "{error}");
        }
    }
}
