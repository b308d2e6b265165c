//! Mutated inputs for our own parsers, none of which may panic. `SGPU_FUZZ_ROUNDS` makes it a long run.

mod mutate;

pub use mutate::{mutate, mutate_text};

use crate::config::{schedule, time_parse};
use crate::model::{JobId, UnixMs, Zone};
use crate::{compose, gpu};

/// The files of `tests/cases` that match a pattern.
pub fn cases(pattern: &str) -> Vec<Vec<u8>> {
    let paths =
        glob::glob(&format!("{}/tests/cases/{pattern}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    paths.map(|path| std::fs::read(path.unwrap()).unwrap()).collect()
}

#[test]
fn saved_nvidia_smi_output() {
    mutate_text(&cases("smi/*.[tx][xm][tl]"), |text| drop(gpu::nvidia::smi::read(text)));
}

#[test]
fn compose_files() {
    let folder = tempfile::tempdir().unwrap();
    let plan = |name: &str, bytes: &[u8]| {
        std::fs::write(folder.path().join(name), bytes).unwrap();
        let request = compose::PlanRequest {
            files: &[folder.path().join("compose.yaml")],
            env_files: &[],
            profiles: &[],
            environment: Default::default(),
        };
        drop(compose::plan(request, &compose::TargetHost::with_count(8), &mut Default::default()));
    };
    let all = || {
        mutate(&cases("compose/*/compose.yaml"), |bytes| plan("compose.yaml", bytes));
        mutate(&["export A='b c' # d\nE=\"${A:-${F:?g}}\\n\"\nH: $$I\n"], |bytes| {
            plan(".env", bytes)
        });
    };
    // A program's main thread has this much, and a test's only a quarter.
    std::thread::scope(|threads| {
        drop(std::thread::Builder::new().stack_size(8 << 20).spawn_scoped(threads, all).unwrap())
    });
}

#[test]
fn what_users_type() {
    let (now, zone) = (UnixMs(1_800_000_000_000), Zone::named("Europe/Oslo").unwrap());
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
        let _ = time_parse::report_window(Some(Some(text)), (None, None), now, zone)
            .map(|week| zone.period_before(week));
        let _ = (
            JobId::parse(text),
            schedule::Schedule::try_from(text.to_owned()).map(|schedule| schedule.next(now, zone)),
        );
    });
}
