//! Reads the accounts and their coordinators from slurmdbd.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::{SlurmClient, site};
use crate::model::accounts::AccountLink;

/// All that slurmdbd says of its accounts.
#[derive(Debug, Default, PartialEq)]
pub struct AccountListing {
    /// The accounts of each cluster, deleted ones included. The parent of `root` is empty.
    pub links: Vec<AccountLink>,
    /// The coordinators of each account that is not deleted, those of its parents included.
    pub coordinators: BTreeMap<String, Vec<String>>,
}

impl SlurmClient {
    pub fn accounts(&self) -> Result<AccountListing> {
        let show = |words: &[&str]| {
            self.run("sacctmgr", &[&["--noheader", "--parsable", "show"], words].concat())
        };
        // An empty user selects the accounts' own associations, and leaves out those of users.
        let associations = show(&[
            "association",
            "withdeleted",
            "woplimits",
            "user=",
            "format=Cluster,Account,ParentName",
        ])?;
        let accounts = show(&["account", "withcoord", "format=Account,Coordinators"])?;
        parse(&associations, &accounts, &self.run("sacctmgr", &["show", "config"])?)
    }
}

fn parse(associations: &str, accounts: &str, config: &str) -> Result<AccountListing> {
    let mut listing = AccountListing::default();
    for [cluster, account, parent] in unambiguous_rows(associations) {
        listing.links.push(AccountLink { cluster, account, parent });
    }
    // The local settings come first, and sacctmgr exits with 0 even if it can show no others.
    let dbd_config = config.split_once("SlurmDBD configuration").unwrap_or_default().1;
    let are_coordinators_off =
        site::values(dbd_config, "DisableCoordDBD").any(|value| value.eq_ignore_ascii_case("yes"));
    for [account, names] in unambiguous_rows(accounts) {
        let names = names.split(',').filter(|name| !name.is_empty() && !are_coordinators_off);
        listing.coordinators.insert(account, names.map(str::to_owned).collect());
    }
    ensure!(
        !listing.links.is_empty() && !listing.coordinators.is_empty(),
        "sacctmgr lists no accounts, not even root"
    );
    ensure!(
        site::values(dbd_config, "PrivateData").next().is_some(),
        "`sacctmgr show config` does not show slurmdbd's settings"
    );
    Ok(listing)
}

/// Reads rows whose fields each end in `|`, and whose key is all fields but the last.
///
/// sacctmgr has no other delimiter and escapes nothing, and coordinators choose the names of their
/// sub-accounts. So a name with `|` or a line break can look like the row of another account. Lines
/// with a wrong number of fields are left out, and so are all rows of a key that comes twice.
fn unambiguous_rows<const N: usize>(output: &str) -> Vec<[String; N]> {
    let mut by_key: BTreeMap<Vec<String>, Vec<[String; N]>> = BTreeMap::new();
    for line in output.lines() {
        let fields = line.strip_suffix('|').unwrap_or_default().split('|').map(str::to_owned);
        match <[String; N]>::try_from(fields.collect::<Vec<String>>()) {
            Ok(row) => by_key.entry(row[..N - 1].to_vec()).or_default().push(row),
            Err(_) => tracing::debug!("cannot read this line of sacctmgr's output: {line:?}"),
        }
    }
    by_key.into_values().filter(|rows| rows.len() == 1).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    // These are from Slurm 22.05.8, on which `old` was deleted, and `a|b` is an account.
    const ASSOCIATIONS: &str = "rig|root||\nrig|a|b|root|\nrig|science|root|\n\
        rig|vision|science|\nrig|old|vision|\ntwo|root||\n";
    const ACCOUNTS: &str = "a|b||\nroot||\nscience|alice|\nvision|alice,bob|\n";
    const CONFIG: &str = "PrivateData = none\n\nSlurmDBD configuration:\nPrivateData = none\n";

    fn coordinators(accounts: &str, config: &str) -> String {
        let listed = parse(ASSOCIATIONS, accounts, config).unwrap().coordinators;
        listed.iter().map(|(account, names)| format!("{account}={};", names.join(","))).collect()
    }

    #[test]
    fn each_account_has_its_parent_and_its_coordinators() {
        let links = parse(ASSOCIATIONS, ACCOUNTS, CONFIG).unwrap().links;
        let links = links.iter().map(|l| format!("{}:{}>{} ", l.cluster, l.account, l.parent));
        assert_eq!(
            links.collect::<String>(),
            "rig:old>vision rig:root> rig:science>root rig:vision>science two:root> "
        );
        assert_eq!(coordinators(ACCOUNTS, CONFIG), "root=;science=alice;vision=alice,bob;");
    }

    #[test]
    fn what_is_ambiguous_cut_off_or_switched_off_grants_nothing() {
        let name_with_line_breaks = format!("{ACCOUNTS}x\nscience|bob|\ny|bob");
        assert_eq!(coordinators(&name_with_line_breaks, CONFIG), "root=;vision=alice,bob;");
        let switched_off = format!("{CONFIG}DisableCoordDBD        = yes\n");
        assert_eq!(coordinators(ACCOUNTS, &switched_off), "root=;science=;vision=;");
        assert!(parse("", ACCOUNTS, CONFIG).is_err());
        assert!(parse(ASSOCIATIONS, "Problem with query.\n", CONFIG).is_err());
        assert!(parse(ASSOCIATIONS, ACCOUNTS, "PrivateData = none\n").is_err());
    }
}
