//! Ids, units and records. Knows nothing of Slurm's text, NVML, SQL or the terminal.

mod agreement;
mod container;
mod device;
mod ids;
mod job;
mod query;
mod reading;
mod rejected;
mod replication;
mod report;
mod sample;
mod status;
mod time;
mod units;
mod usage;
mod zone;

pub use agreement::*;
pub use container::*;
pub use device::*;
pub use ids::*;
pub use job::*;
pub use query::*;
pub use reading::*;
pub use rejected::*;
pub use replication::*;
pub use report::*;
pub use sample::*;
pub use status::*;
pub use time::*;
pub use units::*;
pub use usage::*;
pub use zone::*;

/// A number with a type of its own, so that a swapped argument does not compile.
macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub struct $name(pub $inner);

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }

        impl std::str::FromStr for $name {
            type Err = std::num::ParseIntError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                text.parse().map(Self)
            }
        }
    };
}
pub(crate) use number;

/// An enum that is stored and printed as one fixed word for each variant.
macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$each:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$each])* #[serde(rename = $word)] $variant,)*
        }

        #[allow(dead_code, reason = "not every such enum is read back")]
        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn word(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)*
                }
            }

            pub fn from_word(word: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|each| each.word() == word)
            }
        }
    };
}
pub(crate) use words;
