//! Answers a query from this host's own store, with the warnings that the caller should see.

use std::sync::PoisonError;
use std::time::Duration;

use anyhow::Result;

use super::{Host, OwnCluster, Service};
use crate::model::query::Reply;
use crate::model::{Uid, Visibility};
use crate::query::access::{CoordinatedAccounts, VisibleRecords, is_administrator};
use crate::query::missing_records::{never_reported_warning, rejected_rows_warning};
use crate::query::{Query, QueryContext, reply};
use crate::store::Store;
use crate::sys::clock;

const QUERY_TIMEOUT: Duration = Duration::from_secs(20);

impl Service {
    pub(super) fn answer<Q: Query>(&self, query: &Q, caller: Uid) -> Result<Reply<Q::Answer>> {
        let spare_stores = || self.spare_stores.lock().unwrap_or_else(PoisonError::into_inner);
        // A connection that was not in use may have lost its server meanwhile.
        let store = match std::iter::from_fn(|| spare_stores().pop()).find(Store::is_usable) {
            Some(store) => store,
            None => Store::open_read_only(&self.location)?,
        };
        // With no trusted clock, "now" is the end of the records, and no later time is capacity.
        let now = match &self.host {
            Host::Collector { time, .. } => time.borrow().trusted(clock::boot()).ok(),
            Host::Daemon { .. } => None,
        };
        let answer = store.read(QUERY_TIMEOUT, now, || self.answer_from(&store, query, caller));
        spare_stores().push(store);
        answer
    }

    fn answer_from<Q: Query>(
        &self,
        store: &Store,
        query: &Q,
        caller: Uid,
    ) -> Result<Reply<Q::Answer>> {
        let private = self.jobs_are_private(store)?;
        let local_status = match &self.host {
            Host::Daemon { state, .. } => Some(state.borrow().status()),
            Host::Collector { .. } => None,
        };
        let mut visibility = self.access.visibility(caller, private);
        let withheld_accounts = add_coordinated_accounts(&mut visibility, store)?;
        let records = VisibleRecords::new(store, visibility, local_status);
        let context = QueryContext { records, config: &self.config };
        let mut reply = reply(query, &context)?;

        if let Host::Collector { own_cluster, time } = &self.host {
            if let Some(cluster) = own_cluster() {
                explain_silent_nodes(store, &cluster, query, &mut reply)?;
            }
            // A bill has this warning already, whoever asks for it.
            if is_administrator(caller)
                && let Some(warning) = rejected_rows_warning(&context)?
                && !reply.warnings.contains(&warning)
            {
                reply.warnings.push(warning);
            }
            let time = time.borrow();
            reply.warnings.extend(time.faults.iter().chain(&time.doubt).cloned());
        }

        let mut caller_names = vec![caller.to_string()];
        caller_names.extend(self.user_name(caller));
        if !context.records.shows_everything() && query.asks_about_others(&caller_names) {
            let reason = match private {
                Some(_) => "(PrivateData)",
                None => "until Slurm says that they need not be",
            };
            reply.warnings.push(format!("other users' jobs are private here {reason}"));
            reply.warnings.extend(withheld_accounts);
        }
        Ok(reply)
    }

    /// Gives None until every cluster's Slurm has said so, or not. The strictest decides for all.
    fn jobs_are_private(&self, store: &Store) -> Result<Option<bool>> {
        let own_cluster = match &self.host {
            Host::Daemon { state, .. } => return Ok(state.borrow().private),
            Host::Collector { .. } if self.config.private_data.is_some() => {
                return Ok(self.config.private_data);
            }
            Host::Collector { own_cluster, .. } => own_cluster(),
        };
        let mut by_cluster = store.privacy()?;
        if let Some(cluster) = own_cluster
            && cluster.private.is_some()
        {
            by_cluster.insert(cluster.name, cluster.private);
        }
        let all_known: Option<Vec<bool>> = by_cluster.into_values().collect();
        Ok(all_known.and_then(|all| all.into_iter().max()))
    }
}

/// Adds the accounts that the caller coordinates in slurmdbd. Returns a warning if some of them
/// are withheld.
fn add_coordinated_accounts(visibility: &mut Visibility, store: &Store) -> Result<Option<String>> {
    let Visibility::Only(caller, accounts) = visibility else { return Ok(None) };
    let CoordinatedAccounts { granted, mut withheld } =
        CoordinatedAccounts::of(*caller, store, clock::wall())?;
    accounts.extend(granted);
    withheld.retain(|account| !accounts.contains(account));
    if withheld.is_empty() {
        return Ok(None);
    }
    Ok(Some(format!(
        "slurmdbd has not confirmed lately, for every cluster, that you coordinate {}. So you see \
         only your own jobs there. Please tell your cluster's admins",
        Vec::from_iter(withheld).join(", ")
    )))
}

/// A node that Slurm has powered down is not missing, and one that has never reported is named.
fn explain_silent_nodes<Q: Query>(
    store: &Store,
    cluster: &OwnCluster,
    query: &Q,
    reply: &mut Reply<Q::Answer>,
) -> Result<()> {
    store.excuse_powered_down(&cluster.name, &cluster.off_nodes, &mut reply.coverage)?;
    let scope = query.basis(&reply.answer).scope;
    let mut never_reported = store.never_reported(&cluster.name, &cluster.gpu_nodes)?;
    never_reported.retain(|node| scope.has_node(&cluster.name, node));
    reply.warnings.extend(never_reported_warning(&never_reported));
    Ok(())
}
