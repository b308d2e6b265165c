use super::number;

number! { Mib(i64) }
number! { Celsius(i64) }
number! {
    /// Part of a whole GPU, in millionths.
    Share(i64)
}

impl Mib {
    pub fn from_bytes(bytes: u64) -> Self {
        Self((bytes >> 20).cast_signed())
    }
}

impl Share {
    pub const NONE: Self = Self(0);
    pub const WHOLE: Self = Self(1_000_000);

    /// Rounded down, so that all the parts of one GPU never exceed it.
    pub fn part(self, units: u64, of: u64) -> Option<Self> {
        let part = (self.0 as u128 * u128::from(units.min(of))).checked_div(u128::from(of))?;
        i64::try_from(part).ok().map(Self)
    }

    pub fn fraction(self) -> f64 {
        self.0 as f64 / Self::WHOLE.0 as f64
    }

    /// The share that a MIG profile in a Slurm type (`3g.40gb`, `a100_1g.5gb`) stands for.
    pub fn of_mig_type(kind: &str) -> Option<Self> {
        let slices = |word: &str| word.strip_suffix(['c', 'g'])?.parse::<u64>().ok();
        let kind = kind.to_ascii_lowercase();
        let (profile, memory) = kind.rsplit_once("g.")?;
        memory.contains("gb").then_some(())?;
        let slices = format!("{profile}g").split(['_', '.', '-']).find_map(slices)?;
        let of = if kind.contains("a30") { 4 } else { 7 };
        Self::WHOLE.part(slices, of)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mig_type_gives_its_slices_over_the_cards() {
        for (kind, share) in [
            ("1g.10gb", Some(142_857)),
            ("nvidia_a100_3g.20gb", Some(428_571)),
            ("1c.3g.40gb", Some(142_857)),
            ("a30_2g.12gb", Some(500_000)),
            ("h100", None),
            ("a100_80gb", None),
        ] {
            assert_eq!(Share::of_mig_type(kind), share.map(Share), "{kind}");
        }
    }
}
