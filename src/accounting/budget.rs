//! Works out where a budget stands from its use on each day.

use std::collections::BTreeMap;

use chrono::{Days, NaiveDate};

use crate::model::budget::{BudgetGrant, BudgetState, BudgetStatus};
use crate::model::{Millis, Span, UnixMs, Zone};

/// A few hours say nothing of the pace, since use changes with the time of day.
const MIN_PACE_TIME: Millis = Millis::DAY;

/// The GPU time that counts against one budget, by day.
pub type DailyUse = BTreeMap<NaiveDate, Millis>;

pub fn period(grant: &BudgetGrant, zone: Zone) -> Span {
    Span::new(midnight(grant.from, zone), midnight(grant.until, zone))
}

fn midnight(day: NaiveDate, zone: Zone) -> UnixMs {
    zone.days(day, 1).start
}

/// The status of a budget whose use cannot be known.
pub fn unknown(grant: &BudgetGrant) -> BudgetStatus {
    BudgetStatus {
        grant: grant.clone(),
        state: None,
        used: None,
        counted_from: None,
        pace: None,
        runs_out: None,
    }
}

/// `recorded` is the time from the first record to the moment for which the status is wanted.
pub fn status(grant: &BudgetGrant, daily: &DailyUse, recorded: Span, zone: Zone) -> BudgetStatus {
    let period = period(grant, zone);
    let now = recorded.end;
    let mut status = unknown(grant);
    if now <= period.start {
        status.state = Some(BudgetState::Upcoming);
        status.used = Some(Millis::ZERO);
        return status;
    }
    let counted = period.within(recorded);
    if counted.is_empty() {
        return status;
    }
    status.counted_from = Some(counted.start).filter(|start| *start > period.start);

    let mut used = Millis::ZERO;
    for (day, time) in daily {
        used += *time;
        if used >= grant.granted && status.runs_out.is_none() {
            status.runs_out = Some(*day);
        }
    }
    status.used = Some(used);
    if now < period.end {
        status.pace = pace(daily, counted, zone);
    }
    let state = if used >= grant.granted {
        BudgetState::UsedUp
    } else if now >= period.end {
        BudgetState::Ended
    } else if let Some(pace) = status.pace {
        let moment = moment_of_running_out(grant.granted - used, pace, now);
        status.runs_out = moment.filter(|at| *at < period.end).map(|at| zone.date(at));
        if status.runs_out.is_some() { BudgetState::RunningOut } else { BudgetState::OnTrack }
    } else {
        BudgetState::Started
    };
    BudgetStatus { state: Some(state), ..status }
}

/// The mean use in a day, over the last days of `counted`.
fn pace(daily: &DailyUse, counted: Span, zone: Zone) -> Option<Millis> {
    let first_day = zone.date(counted.end).checked_sub_days(Days::new(BudgetStatus::PACE_DAYS))?;
    let length = Span::new(midnight(first_day, zone).max(counted.start), counted.end).len();
    let used: i64 = daily.range(first_day..).map(|(_, time)| time.0).sum();
    let days = length.as_seconds() / Millis::DAY.as_seconds();
    (length >= MIN_PACE_TIME).then(|| Millis((used as f64 / days).round() as i64))
}

fn moment_of_running_out(left: Millis, pace: Millis, now: UnixMs) -> Option<UnixMs> {
    if pace <= Millis::ZERO {
        return None;
    }
    let days = left.as_seconds() / pace.as_seconds();
    Some(now + Millis((days * Millis::DAY.0 as f64) as i64))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn zone() -> Zone {
        Zone::named("Europe/Oslo").unwrap()
    }

    fn day(text: &str) -> NaiveDate {
        format!("2026-{text}").parse().unwrap()
    }

    fn hours(hours: i64) -> Millis {
        Millis::seconds(hours * 3600)
    }

    /// A budget for June and July, of which 100 hours go on 1 June, and 10 on each of the 3rd to
    /// the 20th.
    fn status_of(granted: i64, first_record: &str, now: &str) -> BudgetStatus {
        let grant = BudgetGrant {
            account: "vision".into(),
            granted: hours(granted),
            from: day("06-01"),
            until: day("08-01"),
        };
        let mut daily: DailyUse = day("06-03").iter_days().take(18).zip([hours(10); 18]).collect();
        daily.insert(day("06-01"), hours(100));
        daily.retain(|at, _| (day(first_record)..day(now)).contains(at));
        let [start, end] = [first_record, now].map(|text| midnight(day(text), zone()));
        status(&grant, &daily, Span::new(start, end), zone())
    }

    #[test]
    fn the_day_of_running_out_follows_the_last_two_weeks() {
        use BudgetState::*;
        for (case, granted, now, state, used, pace, runs_out) in [
            ("25 hours last 2.5 days", 305, "06-21", RunningOut, 280, Some(10), Some("06-23")),
            ("lasts into the last day", 689, "06-21", RunningOut, 280, Some(10), Some("07-31")),
            ("lasts exactly", 690, "06-21", OnTrack, 280, Some(10), None),
            ("younger than two weeks", 225, "06-03", RunningOut, 100, Some(50), Some("06-05")),
            ("no recent use", 281, "07-20", OnTrack, 280, Some(0), None),
            ("ran out earlier", 115, "06-21", UsedUp, 280, Some(10), Some("06-04")),
            ("ran out, and ended", 280, "09-01", UsedUp, 280, None, Some("06-20")),
            ("ended", 300, "08-01", Ended, 280, None, None),
            ("not begun", 300, "06-01", Upcoming, 0, None, None),
        ] {
            let found = status_of(granted, "01-01", now);
            assert_eq!(
                (found.state, found.used, found.pace, found.runs_out, found.counted_from),
                (Some(state), Some(hours(used)), pace.map(hours), runs_out.map(day), None),
                "{case}"
            );
        }
    }

    #[test]
    fn time_before_the_first_record_is_not_taken_for_no_use() {
        let late = status_of(1000, "06-19", "06-21");
        assert_eq!(late.counted_from, Some(midnight(day("06-19"), zone())));
        assert_eq!((late.used, late.pace), (Some(hours(20)), Some(hours(10))));

        let none = status_of(1000, "08-01", "09-01");
        assert_eq!((none.state, none.used, none.left()), (None, None, None));

        let start = midnight(day("06-01"), zone());
        let daily = [(day("06-01"), hours(8))].into();
        let young = status(&late.grant, &daily, Span::new(start, start + hours(23)), zone());
        assert_eq!((young.state, young.pace), (Some(BudgetState::Started), None));
    }

    #[test]
    fn only_the_highest_threshold_that_is_reached_counts() {
        for (granted, reached) in [(351, None), (350, Some(80)), (280, Some(100)), (0, Some(100))] {
            assert_eq!(status_of(granted, "01-01", "06-21").highest_reached(&[100, 80]), reached);
        }
        assert_eq!(status_of(0, "01-01", "06-01").highest_reached(&[100]), None);
    }
}
