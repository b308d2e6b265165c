//! The settings of budgets, under `[billing]`.

use chrono::NaiveDate;
use lettre::message::Mailbox;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::billing::date;
use super::policy::addresses;
use super::values::one_or_list;
use crate::model::Millis;
use crate::model::budget::BudgetGrant;

const MAX_GRANTED_GPU_HOURS: f64 = 1e11;
const MAX_THRESHOLD_PERCENT: u32 = 1000;

/// One entry of `[[billing.budgets]]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "WrittenBudget")]
pub struct Budget {
    pub grant: BudgetGrant,
    /// The owners, who are told at each threshold.
    pub mail_to: Vec<Mailbox>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenBudget {
    #[serde(deserialize_with = "account")]
    account: String,
    #[serde(deserialize_with = "gpu_hours")]
    gpu_hours: Millis,
    #[serde(deserialize_with = "date")]
    from: NaiveDate,
    #[serde(deserialize_with = "date")]
    until: NaiveDate,
    #[serde(default, deserialize_with = "addresses")]
    mail_to: Vec<Mailbox>,
}

impl TryFrom<WrittenBudget> for Budget {
    type Error = String;

    fn try_from(written: WrittenBudget) -> Result<Self, String> {
        let WrittenBudget { account, gpu_hours, from, until, mail_to } = written;
        if until <= from {
            return Err(format!(
                "the budget of {account:?} has no days: set `until` to the day after its last day"
            ));
        }
        Ok(Self { grant: BudgetGrant { account, granted: gpu_hours, from, until }, mail_to })
    }
}

/// The percentages of a budget at which its owners are told.
#[derive(Clone, Debug)]
pub struct BudgetThresholds(pub Vec<u32>);

impl Default for BudgetThresholds {
    fn default() -> Self {
        Self(vec![75, 90, 100])
    }
}

impl<'de> Deserialize<'de> for BudgetThresholds {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let read = |value: &toml::Value| {
            let percent = u32::try_from(value.as_integer()?).ok()?;
            (1..=MAX_THRESHOLD_PERCENT).contains(&percent).then_some(percent)
        };
        one_or_list(&toml::Value::deserialize(input)?, read).map(Self).ok_or_else(|| {
            D::Error::custom(format!(
                "give whole percentages from 1 to {MAX_THRESHOLD_PERCENT}, such as [75, 90, 100], \
                 or [] for no emails"
            ))
        })
    }
}

fn account<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let given = toml::Value::deserialize(input)?;
    let name = given.as_str().map(str::trim).filter(|name| !name.is_empty() && !name.contains(','));
    name.map(str::to_owned).ok_or_else(|| {
        D::Error::custom(
            "give one account's name, in quotes. For several accounts to share a budget, give \
             their parent account",
        )
    })
}

fn gpu_hours<'de, D: Deserializer<'de>>(input: D) -> Result<Millis, D::Error> {
    let hours = f64::deserialize(input).ok();
    let hours = hours.filter(|hours| (0.0..=MAX_GRANTED_GPU_HOURS).contains(hours));
    hours.map(|hours| Millis((hours * Millis::HOUR.0 as f64).round() as i64)).ok_or_else(|| {
        D::Error::custom(format!(
            "cannot use this as GPU-hours: write a number from 0 to {MAX_GRANTED_GPU_HOURS}, with \
             no quotes, such as 20000"
        ))
    })
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    #[test]
    fn a_wrong_budget_or_threshold_names_its_line_and_the_fix() {
        for (text, fix) in [
            ("[[billing.budgets]]\naccount = 'a,b'", "their parent account"),
            ("[[billing.budgets]]\naccount = ['a']", "one account's name"),
            ("[[billing.budgets]]\ngpu_hours = -1", "from 0 to"),
            ("[[billing.budgets]]\nmail_to = 'pi'", "not an email address"),
            ("[billing]\nbudget_thresholds = [0.8]", "whole percentages"),
        ] {
            let error = Config::parse(text).unwrap_err();
            assert!(error.starts_with("line 2: ") && error.contains(fix), "{error}");
        }
    }
}
