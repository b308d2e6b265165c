//! Units of memory, temperature and GPU share. The units of time are in `time`.

use super::number;

number! {
    /// An amount of memory, in mebibytes.
    Mib(i64)
}
number! {
    /// A temperature, in whole degrees Celsius.
    Celsius(i64)
}
number! {
    /// A part of a whole GPU, in millionths.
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

    /// Returns `units / total_units` of this share, or None if `total_units` is 0. It rounds down,
    /// so that the parts of one GPU never add up to more than the GPU.
    pub fn part(self, units: u64, total_units: u64) -> Option<Self> {
        let part = (self.0 as u128 * u128::from(units.min(total_units)))
            .checked_div(u128::from(total_units))?;
        i64::try_from(part).ok().map(Self)
    }

    pub fn fraction(self) -> f64 {
        self.0 as f64 / Self::WHOLE.0 as f64
    }

    /// Returns the share that a MIG profile in a Slurm type (`3g.40gb`, `a100_1g.5gb`) stands for.
    pub fn of_mig_type(kind: &str) -> Option<Self> {
        let slices = |word: &str| word.strip_suffix(['c', 'g'])?.parse::<u64>().ok();
        let kind = kind.to_ascii_lowercase();
        let (profile, memory) = kind.rsplit_once("g.")?;
        if !memory.contains("gb") {
            return None;
        }
        let slices = format!("{profile}g").split(['_', '.', '-']).find_map(slices)?;
        let card_slices = if kind.contains("a30") { 4 } else { 7 };
        Self::WHOLE.part(slices, card_slices)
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
