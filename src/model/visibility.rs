//! The result of the privacy rule for one caller. `query::access` decides it.

use super::Uid;

/// Whose runs a caller may see.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Visibility {
    All,
    /// Their own, and those of the accounts that they coordinate.
    Only(Uid, Vec<String>),
}

impl Visibility {
    pub fn shows(&self, owner: Option<Uid>, account: Option<&str>) -> bool {
        match self {
            Self::All => true,
            Self::Only(uid, accounts) => {
                owner == Some(*uid) || accounts.iter().any(|own| Some(own.as_str()) == account)
            }
        }
    }
}
