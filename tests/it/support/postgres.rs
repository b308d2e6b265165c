use super::*;

pub struct Postgres(TempDir);

impl Postgres {
    pub fn up(options: &[&str]) -> Self {
        let server = Self(open_folder());
        server.run("up", options).ok();
        server
    }

    pub fn run(&self, verb: &str, options: &[&str]) -> Ran {
        run(Command::new(repo("tests/rig/postgres")).arg(verb).arg(self.0.path()).args(options))
    }

    pub fn url(&self) -> String {
        format!("postgres://sgpu@/postgres?host={}", self.0.path().display())
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.run("down", &[]);
    }
}
