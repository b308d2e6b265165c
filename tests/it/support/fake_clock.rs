//! A wall clock that a test can step, for the programs that it starts. libfaketime leaves the
//! monotonic clocks alone, as a real step does.

use super::*;

pub struct FakeClock {
    file: PathBuf,
    library: String,
}

impl FakeClock {
    /// `offset` is libfaketime's, such as `+30d`.
    pub fn new(file: PathBuf, offset: &str) -> Self {
        let library = succeed(Command::new("faketime").args(["now", "printenv", "LD_PRELOAD"]));
        let clock = Self { file, library: library.trim().to_owned() };
        clock.set(offset);
        clock
    }

    pub fn set(&self, offset: &str) {
        let draft = self.file.with_extension("next");
        fs::write(&draft, offset).unwrap();
        fs::rename(draft, &self.file).unwrap();
    }

    pub fn apply(&self, mut command: Command) -> Command {
        command.env("LD_PRELOAD", &self.library).env("FAKETIME_TIMESTAMP_FILE", &self.file);
        command.env("FAKETIME_NO_CACHE", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        command
    }
}
