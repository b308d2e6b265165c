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
        Self::WHOLE.part(slices, slices_of_card(&kind))
    }
}

/// Tells from a MIG type in lower case how many slices its card has. Most cards have seven. The
/// others are known by their name, or by a profile that no card with seven slices has.
fn slices_of_card(kind: &str) -> u64 {
    const TWO_SLICES: [&str; 3] = ["pro4500", "1g.16gb", "2g.32gb"];
    const A30: [&str; 4] = ["a30", "1g.6gb", "2g.12gb", "4g.24gb"];
    // An H100 NVL has a profile `1g.24gb` too, but not with graphics.
    const RTX_PRO_6000: [&str; 4] = ["6000", "2g.48gb", "4g.96gb", "1g.24gb+gfx"];
    let kind = kind.replace(['_', '-'], "");
    let has_any = |marks: &[&str]| marks.iter().any(|mark| kind.contains(mark));
    if has_any(&TWO_SLICES) {
        2
    } else if has_any(&A30) || has_any(&RTX_PRO_6000) {
        4
    } else {
        7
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
            ("1g.6gb+me", Some(250_000)),
            ("4g.24gb", Some(1_000_000)),
            ("2g.24gb", Some(285_714)),
            ("1g.24gb", Some(142_857)),
            ("rtx_pro_6000_1g.24gb", Some(250_000)),
            ("1g.24gb+gfx", Some(250_000)),
            ("2g.48gb", Some(500_000)),
            ("4g.48gb", Some(571_428)),
            ("1g.16gb", Some(500_000)),
            ("h100", None),
            ("a100_80gb", None),
        ] {
            assert_eq!(Share::of_mig_type(kind), share.map(Share), "{kind}");
        }
    }
}
