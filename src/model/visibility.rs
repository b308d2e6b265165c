//! The result of the privacy rule for one caller. `query::access` decides it.

use super::Uid;

/// Whose runs a caller may see.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Visibility {
    All,
    /// The caller may see the runs of this uid, and those of the accounts that they coordinate.
    Only(Uid, Vec<String>),
}

impl Visibility {
    /// Returns true if the caller may see something that has this owner and this account.
    pub fn shows(&self, owner: Option<Uid>, account: Option<&str>) -> bool {
        match self {
            Self::All => true,
            Self::Only(uid, accounts) => {
                owner == Some(*uid) || accounts.iter().any(|name| Some(name.as_str()) == account)
            }
        }
    }
}
