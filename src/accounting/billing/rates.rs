//! The price of a GPU-hour: which of the rates in the settings applies to some usage at some time.

use crate::config::{Config, RateRule};
use crate::model::breakdown::Dimension;
use crate::model::{Price, UnixMs};

/// All that a price can depend on, apart from the time. A name that is not known is None, and no
/// rule that asks for such a name matches it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Purchase<'a> {
    pub gpu_type: Option<&'a str>,
    pub partition: Option<&'a str>,
    pub qos: Option<&'a str>,
    pub account: Option<&'a str>,
}

#[derive(Clone, Debug)]
pub struct Rates {
    /// Each rule with the moment from which it applies, in the order of the settings.
    rules: Vec<(UnixMs, RateRule)>,
    /// The price where no rule matches.
    default: Option<Price>,
}

impl Rates {
    pub fn new(config: &Config) -> Self {
        let with_start = |rule: &RateRule| {
            let start = rule.from.map_or(UnixMs::EPOCH, |day| config.timezone.days(day, 1).start);
            (start, rule.clone())
        };
        Self {
            rules: config.billing.rates.iter().map(with_start).collect(),
            default: config.report.cost_per_gpu_hour.and_then(Price::from_setting),
        }
    }

    /// True if the settings give no price at all.
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty() && self.default.is_none()
    }

    /// Returns None for usage that no rate covers. That is not the same as free.
    pub fn price(&self, purchase: Purchase, at: UnixMs) -> Option<Price> {
        let last_match =
            self.rules.iter().rfind(|(start, rule)| *start <= at && matches(rule, purchase));
        last_match.map(|(_, rule)| rule.per_gpu_hour).or(self.default)
    }

    /// The names on which some price depends.
    pub fn dimensions(&self) -> impl Iterator<Item = Dimension> {
        let is_named = |names: fn(&RateRule) -> &[String]| {
            self.rules.iter().any(|(_, rule)| !names(rule).is_empty())
        };
        let all = [
            is_named(|rule| &rule.gpu_types).then_some(Dimension::Type),
            is_named(|rule| &rule.partitions).then_some(Dimension::Partition),
            is_named(|rule| &rule.qos).then_some(Dimension::Qos),
            is_named(|rule| &rule.accounts).then_some(Dimension::Account),
        ];
        all.into_iter().flatten()
    }

    /// The midnights at which a price may change, for [`Span::cut_at`](crate::model::Span::cut_at).
    pub fn changes(&self) -> impl Iterator<Item = UnixMs> {
        self.rules.iter().map(|(start, _)| *start).filter(|start| *start > UnixMs::EPOCH)
    }
}

/// Slurm ignores the case of types, QOS and accounts, but not that of partitions.
fn matches(rule: &RateRule, purchase: Purchase) -> bool {
    let allows = |names: &[String], name: Option<&str>, is_same: fn(&str, &str) -> bool| {
        names.is_empty() || name.is_some_and(|name| names.iter().any(|own| is_same(own, name)))
    };
    allows(&rule.gpu_types, purchase.gpu_type, str::eq_ignore_ascii_case)
        && allows(&rule.partitions, purchase.partition, str::eq)
        && allows(&rule.qos, purchase.qos, str::eq_ignore_ascii_case)
        && allows(&rule.accounts, purchase.account, str::eq_ignore_ascii_case)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Millis;

    const SETTINGS: &str = "timezone = 'Europe/Oslo'
        billing.rates = [
            { type = 'H100', per_gpu_hour = 2 },
            { type = 'h100', from = '2026-11-15', per_gpu_hour = 2.5 },
            { partition = ['low', 'test'], qos = 'scavenger', per_gpu_hour = 0.1 },
            { account = 'teaching', per_gpu_hour = 0 },
        ]\n";
    /// The midnight that begins 2026-11-15 in Oslo.
    const CHANGE: UnixMs = UnixMs(1_794_697_200_000);

    #[test]
    fn the_last_rule_that_matches_gives_the_price() {
        let rates = Rates::new(&toml::from_str(SETTINGS).unwrap());
        assert_eq!(rates.changes().collect::<Vec<UnixMs>>(), [CHANGE]);
        for (case, names, at, expected) in [
            ("before the change", ["h100", "gpu", "normal", "a"], CHANGE - Millis(1), "2"),
            ("from the change on", ["h100", "gpu", "normal", "a"], CHANGE, "2.5"),
            ("both conditions hold", ["h100", "test", "scavenger", "a"], CHANGE, "0.1"),
            ("one condition holds", ["h100", "low", "normal", "a"], CHANGE, "2.5"),
            ("an unknown QOS", ["h100", "low", "", "a"], CHANGE, "2.5"),
            ("free", ["", "low", "scavenger", "teaching"], CHANGE, "0"),
            ("no rule", ["a100", "gpu", "normal", "a"], CHANGE, "none"),
        ] {
            let [gpu_type, partition, qos, account] =
                names.map(|name| Some(name).filter(|name| !name.is_empty()));
            let price = rates.price(Purchase { gpu_type, partition, qos, account }, at);
            assert_eq!(price, Price::parse(expected), "{case}");
        }
    }

    #[test]
    fn the_reports_rate_covers_what_no_rule_does() {
        let settings = format!("{SETTINGS}report.cost_per_gpu_hour = 1.2");
        let rates = Rates::new(&toml::from_str(&settings).unwrap());
        assert_eq!(rates.price(Purchase::default(), CHANGE), Price::parse("1.20"));
    }
}
