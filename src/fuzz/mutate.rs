//! Seeded damage to inputs.

const SPLINTERS: [&str; 24] = [
    "",
    "-",
    "0",
    "99999999999999999999",
    "9223372036854775807",
    "4294967295",
    "-9223372036854775808",
    "1e308",
    "NaN",
    "[",
    "]",
    "(",
    ":",
    ",",
    "|",
    "\n",
    "\"",
    "\\",
    "${",
    "é",
    "学",
    "\0",
    "%",
    "=",
];

/// Gives `parse` each seed with a few pieces cut, repeated or replaced.
pub fn mutate(seeds: &[impl AsRef<[u8]>], parse: impl Fn(&[u8])) {
    let rounds: u64 = std::env::var("SGPU_FUZZ_ROUNDS").map_or(300, |text| text.parse().unwrap());
    for round in 0..rounds {
        let mut dice = fastrand::Rng::with_seed(round);
        let mut bytes = dice.choice(seeds).unwrap().as_ref().to_vec();
        for _ in 0..dice.usize(1..6) {
            let start = dice.usize(..=bytes.len());
            let end = (start + dice.usize(..8)).min(bytes.len());
            let piece = match dice.u8(..5) {
                0 => bytes[start..end].repeat(dice.usize(2..40)),
                1 => vec![dice.u8(..)],
                _ => dice.choice(SPLINTERS).unwrap().into(),
            };
            bytes.splice(start..end, piece);
        }
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| parse(&bytes)));
        assert!(outcome.is_ok(), "round {round}: {:?}", String::from_utf8_lossy(&bytes));
    }
}

pub fn mutate_text(seeds: &[impl AsRef<[u8]>], parse: impl Fn(&str)) {
    mutate(seeds, |bytes| parse(&String::from_utf8_lossy(bytes)));
}
