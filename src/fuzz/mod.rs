//! Mutated inputs for our own parsers, none of which may panic. `SGPU_FUZZ_ROUNDS` makes it a long run.

mod mutate;

pub use mutate::{mutate, mutate_text};

/// The files of `tests/cases` that match a pattern.
pub fn cases(pattern: &str) -> Vec<Vec<u8>> {
    let paths =
        glob::glob(&format!("{}/tests/cases/{pattern}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    paths.map(|path| std::fs::read(path.unwrap()).unwrap()).collect()
}
