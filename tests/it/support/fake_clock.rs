//! A wall clock that a test can step, for the programs that it starts. libfaketime leaves the
//! monotonic clocks alone, as a real step does.

use super::*;

/// The loader fills in `$LIB`. The `faketime` program knows this path too, but it fails if a killed
/// process that had the same pid has left its semaphore behind.
const LIBRARY: &str = "/usr/$LIB/faketime/libfaketime.so.1";

pub struct FakeClock {
    file: PathBuf,
}

impl FakeClock {
    /// `offset` is libfaketime's, such as `+30d`.
    pub fn new(file: PathBuf, offset: &str) -> Self {
        let clock = Self { file };
        clock.set(offset);
        clock
    }

    pub fn set(&self, offset: &str) {
        let draft = self.file.with_extension("next");
        fs::write(&draft, offset).unwrap();
        fs::rename(draft, &self.file).unwrap();
    }

    pub fn apply(&self, mut command: Command) -> Command {
        command.env("LD_PRELOAD", LIBRARY).env("FAKETIME_TIMESTAMP_FILE", &self.file);
        command.env("FAKETIME_NO_CACHE", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        command
    }
}
