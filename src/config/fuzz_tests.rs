//! Feeds mutated times, job ids and schedules to their parsers.

use crate::config::{schedule, time_parse};
use crate::fuzz::mutate_text;
use crate::model::{JobId, UnixMs, Zone};

#[test]
fn no_time_job_id_or_schedule_causes_a_panic() {
    let now = UnixMs(1_800_000_000_000);
    let zone = Zone::named("Europe/Oslo").unwrap();
    let seeds = [
        "2026-03-29T02:30:00",
        "03/01/26-1:05pm",
        "now-7days",
        "12w",
        "2026-W53",
        "123_4",
        "7+1",
        "0,30 2-5/2 1 * mon-fri",
    ];
    mutate_text(&seeds, |text| {
        let _ = time_parse::instant(text, now, zone).map(|at| zone.local(at));
        let bounds = time_parse::WindowBounds { since: None, until: None };
        let _ = time_parse::report_window(Some(Some(text)), bounds, now, zone)
            .map(|week| zone.period_before(week));
        let _ = JobId::parse(text);
        let _ =
            schedule::Schedule::try_from(text.to_owned()).map(|schedule| schedule.next(now, zone));
    });
}
