//! The sizes that are smaller than a card: its MIG profiles, and cards with less memory.
//!
//! The profiles are those of NVIDIA's MIG User Guide, and of the default configuration of NVIDIA's
//! `mig-parted`. Those that differ only in their media engines are left out.

use crate::model::Mib;
use crate::model::demand::SizeKind;

/// The usual amounts of memory in data center cards.
const CARD_GB: [i64; 4] = [16, 24, 48, 80];
/// Another card counts as smaller if it has at most this much of the memory.
const SMALLER_PERCENT: i64 = 70;
/// The driver reports up to this much more or less memory than a card is sold with.
const MEMORY_TOLERANCE_PERCENT: i64 = 8;

/// The compute slices of a profile, the GB in its name, and how many of it one card can hold.
type Profile = (u32, i64, u32);

/// Some models that are split in the same way.
struct MigCards {
    models: &'static [&'static str],
    gb: i64,
    slices: u32,
    profiles: &'static [Profile],
}

#[rustfmt::skip]
const MIG_CARDS: [MigCards; 12] = [
    MigCards { models: &["a30"], gb: 24, slices: 4,
        profiles: &[(1, 6, 4), (2, 12, 2)] },
    MigCards { models: &["a100", "a800"], gb: 40, slices: 7,
        profiles: &[(1, 5, 7), (1, 10, 4), (2, 10, 3), (3, 20, 2), (4, 20, 1)] },
    MigCards { models: &["a100", "a800", "h100", "h800"], gb: 80, slices: 7,
        profiles: &[(1, 10, 7), (1, 20, 4), (2, 20, 3), (3, 40, 2), (4, 40, 1)] },
    MigCards { models: &["h100", "h800"], gb: 94, slices: 7,
        profiles: &[(1, 12, 7), (1, 24, 4), (2, 24, 3), (3, 47, 2), (4, 47, 1)] },
    MigCards { models: &["h100", "gh200", "h20"], gb: 96, slices: 7,
        profiles: &[(1, 12, 7), (1, 24, 4), (2, 24, 3), (3, 48, 2), (4, 48, 1)] },
    MigCards { models: &["h200"], gb: 141, slices: 7,
        profiles: &[(1, 18, 7), (1, 35, 4), (2, 35, 3), (3, 71, 2), (4, 71, 1)] },
    MigCards { models: &["gh200"], gb: 144, slices: 7,
        profiles: &[(1, 18, 7), (1, 36, 4), (2, 36, 3), (3, 72, 2), (4, 72, 1)] },
    MigCards { models: &["b200"], gb: 180, slices: 7,
        profiles: &[(1, 23, 7), (1, 45, 4), (2, 45, 3), (3, 90, 2), (4, 90, 1)] },
    MigCards { models: &["gb200"], gb: 186, slices: 7,
        profiles: &[(1, 23, 7), (1, 47, 4), (2, 47, 3), (3, 93, 2), (4, 93, 1)] },
    MigCards { models: &["b300"], gb: 269, slices: 7,
        profiles: &[(1, 34, 7), (1, 67, 4), (2, 67, 3), (3, 135, 2), (4, 135, 1)] },
    MigCards { models: &["gb300"], gb: 278, slices: 7,
        profiles: &[(1, 35, 7), (1, 70, 4), (2, 70, 3), (3, 139, 2), (4, 139, 1)] },
    MigCards { models: &["rtxpro6000"], gb: 96, slices: 4,
        profiles: &[(1, 24, 4), (2, 48, 2)] },
];

#[derive(Clone, Debug, PartialEq)]
pub struct SmallerSize {
    pub kind: SizeKind,
    pub name: String,
    /// The memory that the name promises. The real amount is up to 12% less.
    pub memory: Mib,
    /// How fast it is, as a part of the card's speed.
    pub speed: f64,
    /// How many of it take the place of one card. It is None for another card.
    pub per_card: Option<f64>,
}

/// Returns a card's MIG profiles and then the smaller cards, each from small to large.
pub fn smaller_than(model: &str, memory: Mib) -> Vec<SmallerSize> {
    let mut sizes = Vec::new();
    if let Some(cards) = mig_cards(model, memory) {
        for &(slices, gb, per_card) in cards.profiles {
            let speed = f64::from(slices) / f64::from(cards.slices);
            sizes.push(SmallerSize {
                kind: SizeKind::Mig,
                name: format!("{slices}g.{gb}gb"),
                memory: Mib(gb << 10),
                speed,
                // A card holds one 4g instance, and the rest of it can still be given out.
                per_card: Some(if per_card == 1 { 1.0 / speed } else { per_card.into() }),
            });
        }
    }
    for gb in CARD_GB.into_iter().filter(|gb| 100 * (gb << 10) <= SMALLER_PERCENT * memory.0) {
        sizes.push(SmallerSize {
            kind: SizeKind::Card,
            name: format!("{gb}gb"),
            memory: Mib(gb << 10),
            // The real speed depends on the model and on the work. Memory is a rough guide to it.
            speed: (gb << 10) as f64 / memory.0 as f64,
            per_card: None,
        });
    }
    sizes
}

fn mig_cards(model: &str, memory: Mib) -> Option<&'static MigCards> {
    let model = model.to_ascii_lowercase();
    let distance = |cards: &&MigCards| ((cards.gb << 10) - memory.0).abs();
    MIG_CARDS
        .iter()
        .filter(|cards| cards.models.iter().any(|name| names_model(&model, name)))
        .filter(|cards| 100 * distance(cards) <= MEMORY_TOLERANCE_PERCENT * (cards.gb << 10))
        .min_by_key(distance)
}

/// True if `a100` is in `nvidia a100-sxm4-40gb` or `a100m80`, but not in `rtx a1000` or `ga100`.
/// The name may also be split into words, as in `rtx pro 6000`.
fn names_model(model: &str, name: &str) -> bool {
    let words: Vec<&str> = model.split(|c: char| !c.is_ascii_alphanumeric()).collect();
    (0..words.len()).any(|first| {
        let mut joined = String::new();
        words[first..].iter().any(|word| {
            joined += word;
            joined.strip_prefix(name).is_some_and(|rest| !rest.starts_with(char::is_numeric))
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_is_known_by_its_name_and_its_memory() {
        for (model, mib, expected) in [
            ("NVIDIA A100-SXM4-40GB", 40_960, "1g.5gb 1g.10gb 2g.10gb 3g.20gb 4g.20gb 16gb 24gb"),
            ("a100m80", 81_920, "1g.10gb 1g.20gb 2g.20gb 3g.40gb 4g.40gb 16gb 24gb 48gb"),
            ("NVIDIA H100 NVL", 95_830, "1g.12gb 1g.24gb 2g.24gb 3g.47gb 4g.47gb 16gb 24gb 48gb"),
            (
                "NVIDIA GH200 144G HBM3e",
                146_831,
                "1g.18gb 1g.36gb 2g.36gb 3g.72gb 4g.72gb 16gb 24gb 48gb 80gb",
            ),
            ("nvidia_h200", 143_771, "1g.18gb 1g.35gb 2g.35gb 3g.71gb 4g.71gb 16gb 24gb 48gb 80gb"),
            ("NVIDIA A30", 24_576, "1g.6gb 2g.12gb 16gb"),
            ("NVIDIA RTX PRO 6000 Blackwell", 97_887, "1g.24gb 2g.48gb 16gb 24gb 48gb"),
            ("NVIDIA A40", 46_068, "16gb 24gb"),
            ("NVIDIA RTX A3000", 24_576, "16gb"),
            ("NVIDIA A100", 65_536, "16gb 24gb"),
            ("AMD Instinct MI300X", 196_592, "16gb 24gb 48gb 80gb"),
            ("Tesla T4", 15_360, ""),
        ] {
            let sizes = smaller_than(model, Mib(mib));
            let names: Vec<&str> = sizes.iter().map(|size| size.name.as_str()).collect();
            assert_eq!(names.join(" "), expected, "{model}");
        }
    }

    #[test]
    fn the_instances_of_a_profile_fit_on_their_card() {
        for cards in &MIG_CARDS {
            for &(slices, gb, per_card) in cards.profiles {
                assert!(slices * per_card <= cards.slices, "{slices}g.{gb}gb");
                // A name is rounded up to whole GB.
                assert!((gb - 1) * i64::from(per_card) <= cards.gb, "{slices}g.{gb}gb");
            }
        }
    }
}
