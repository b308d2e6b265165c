//! Checks that mutated Compose files never cause a panic.

use crate::compose;
use crate::fuzz::{cases, mutate};

const ON_AMD: &str = "services: {s: {image: vllm/vllm-openai-rocm, runtime: amd, \
    devices: ['/dev/kfd:/dev/kfd:rw', /dev/dri], environment: {HIP_VISIBLE_DEVICES: '1,GPU-ab', \
    ROCR_VISIBLE_DEVICES: '2,0', AMD_VISIBLE_DEVICES: '0-2,5,0xab'}}}";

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
        let _ =
            compose::plan(request, &compose::TargetHost::with_count(8), &mut Default::default());
    };
    let fuzz = || {
        mutate(&cases("compose/*/compose.yaml"), |bytes| plan("compose.yaml", bytes));
        mutate(&[ON_AMD], |bytes| plan("compose.yaml", bytes));
        mutate(&["export A='b c' # d\nE=\"${A:-${F:?g}}\\n\"\nH: $$I\n"], |bytes| {
            plan(".env", bytes)
        });
    };
    // A program's main thread has 8 MiB of stack, but a test's thread has only a quarter of that.
    std::thread::scope(|threads| {
        std::thread::Builder::new().stack_size(8 << 20).spawn_scoped(threads, fuzz).unwrap();
    });
}
