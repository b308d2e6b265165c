//! Finds billing settings that can be read, but cannot be what the site meant.

use std::collections::BTreeSet;

use crate::config::{Billing, RateRule};
use crate::model::names::{NamesQuery, RecordedNames, did_you_mean};

/// The query whose answer [`unknown_names`] needs. It is None if the settings name nothing.
pub fn names_query(settings: &Billing) -> Option<NamesQuery> {
    let names_something = |rule: &RateRule| conditions(rule).iter().any(|names| !names.is_empty());
    if settings.accounts.is_empty() && !settings.rates.iter().any(names_something) {
        return None;
    }
    let qos = settings.rates.iter().flat_map(|rule| &rule.qos);
    Some(NamesQuery { qos: qos.map(|name| name.to_lowercase()).collect(), ..NamesQuery::default() })
}

/// Returns a warning for each name that matches no record.
pub fn unknown_names(settings: &Billing, known: &RecordedNames) -> Vec<String> {
    let mut warnings = Vec::new();
    let mut report = |subject: &str, kind: &str, name: &str, known: &BTreeSet<String>| {
        let advice = did_you_mean(name, known);
        warnings.push(format!("{subject} names the {kind} {name:?}, which no record has.{advice}"));
    };
    for (rule, number) in settings.rates.iter().zip(1..) {
        let subject = format!("rule {number} of [[billing.rates]]");
        for name in rule.partitions.iter().filter(|name| !known.partitions.contains(*name)) {
            report(&subject, "partition", name, &known.partitions);
        }
        let mut of_any_case = vec![("type", &rule.gpu_types, &known.types)];
        // A name that is hidden from the caller would look like one that does not exist.
        if !known.is_private {
            of_any_case.push(("QOS", &rule.qos, &known.qos));
            of_any_case.push(("account", &rule.accounts, &known.accounts));
        }
        for (kind, names, known) in of_any_case {
            let is_known = |name: &str| known.iter().any(|known| known.eq_ignore_ascii_case(name));
            for name in names.iter().filter(|name| !is_known(name)) {
                report(&subject, kind, name, known);
            }
        }
    }
    for name in settings.accounts.keys() {
        if !known.is_private && !known.accounts.contains(name) {
            report("`accounts` under [billing]", "account", name, &known.accounts);
        }
    }
    warnings.extend(parents_without_jobs(settings, known));
    warnings
}

/// Such a name is spelt rightly, but whoever wrote it meant the accounts under it.
fn parents_without_jobs(settings: &Billing, known: &RecordedNames) -> Vec<String> {
    let has_only_sub_accounts = |name: &&String| {
        known.parents_without_jobs.iter().any(|parent| parent.eq_ignore_ascii_case(name))
    };
    let mut warnings = Vec::new();
    for (rule, number) in settings.rates.iter().zip(1..) {
        for name in rule.accounts.iter().filter(has_only_sub_accounts) {
            warnings.push(format!(
                "rule {number} of [[billing.rates]] names the account {name:?}, which has no job \
                 of its own. A rule does not reach sub-accounts: list them in it."
            ));
        }
    }
    if settings.roll_up.is_none() {
        for name in settings.accounts.keys().filter(has_only_sub_accounts) {
            warnings.push(format!(
                "`accounts` under [billing] names the account {name:?}, which has no job of its \
                 own. To put its sub-accounts on its statement, set `roll_up` there."
            ));
        }
    }
    warnings
}

/// Returns a warning for each rule that never applies, because a later one always wins.
pub fn overridden_rules(settings: &Billing) -> Vec<String> {
    let rules = &settings.rates;
    let mut warnings = Vec::new();
    for (index, rule) in rules.iter().enumerate() {
        if let Some(later) = (index + 1..rules.len()).find(|later| covers(&rules[*later], rule)) {
            warnings.push(format!(
                "rule {} of [[billing.rates]] never applies, because rule {} matches all the same \
                 usage and the last match wins. Put general and older rules first",
                index + 1,
                later + 1
            ));
        }
    }
    warnings
}

fn conditions(rule: &RateRule) -> [&[String]; 4] {
    [&rule.gpu_types, &rule.partitions, &rule.qos, &rule.accounts]
}

/// True if `wide` matches everything that `narrow` does.
fn covers(wide: &RateRule, narrow: &RateRule) -> bool {
    let allows_all = |(wide, narrow): (&[String], &[String])| {
        wide.is_empty() || (!narrow.is_empty() && narrow.iter().all(|name| wide.contains(name)))
    };
    wide.from <= narrow.from && conditions(wide).into_iter().zip(conditions(narrow)).all(allows_all)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(rates: &str) -> Billing {
        let rules = rates.replace('}', ", per_gpu_hour = 1 }").replace("{,", "{");
        toml::from_str(&format!("rates = [{rules}]")).unwrap()
    }

    #[test]
    fn a_rule_that_can_never_win_is_reported() {
        for (rates, is_reported) in [
            ("{type = 'h100'}, {}", true),
            ("{}, {type = 'h100'}", false),
            ("{type = 'h100', from = '2026-11-15'}, {type = 'h100'}", true),
            ("{type = 'h100'}, {type = 'h100', from = '2026-11-15'}", false),
            ("{type = 'h100', qos = 'low'}, {type = ['a100', 'h100']}", true),
            ("{type = ['a100', 'h100']}, {type = 'h100'}", false),
            ("{type = 'h100'}, {account = 'vision'}", false),
        ] {
            assert_eq!(
                overridden_rules(&settings(rates)).len(),
                usize::from(is_reported),
                "{rates}"
            );
        }
    }

    #[test]
    fn a_name_that_may_only_be_hidden_is_not_called_unknown() {
        let settings = settings("{type = ['H100', 'h10'], account = 'visoin'}");
        let mut known = RecordedNames {
            types: ["h100".to_owned()].into(),
            accounts: ["vision".to_owned()].into(),
            ..RecordedNames::default()
        };
        let warnings = unknown_names(&settings, &known);
        assert_eq!(warnings.len(), 2, "{warnings:?}");
        assert!(warnings[0].ends_with(r#""h10", which no record has. Did you mean "h100"?"#));
        assert!(warnings[1].ends_with(r#"Did you mean "vision"?"#));
        known.is_private = true;
        assert_eq!(unknown_names(&settings, &known), warnings[..1]);
    }
}
