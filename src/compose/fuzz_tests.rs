//! Compose files, mutated.

use crate::compose;
use crate::fuzz::{cases, mutate};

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
