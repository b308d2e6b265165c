//! Checks of the collector, and of the credentials that reach it.

use anyhow::Context;

use super::{DEADLINE, Doctor, Outcome};
use crate::api::auth::identity::Authenticator;
use crate::api::client::CollectorClient;
use crate::model::query::{LiveQuery, Reply, Scope};
use crate::query::Query;
use crate::query::service::REJECTED_ADVICE;
use crate::render::counted;
use crate::sys::{exec, listen};

impl Doctor<'_> {
    pub(super) fn munge(&self) -> Outcome {
        let settings = &self.config.collector;
        if settings.urls().is_empty() || settings.key_file.is_some() {
            return Ok(None);
        }
        let settings = settings.clone();
        let round_trip = crate::api::blocking(move || {
            let authenticator = Authenticator::new(&settings)?;
            authenticator.check("", &authenticator.sign("", &[], None)?).map(drop)
        });
        let outcome = exec::block_on(async { tokio::time::timeout(DEADLINE, round_trip).await? });
        outcome.context("start munged, or set `key_file` under [collector]")?;
        Ok(Some("credentials can be made and read".to_owned()))
    }

    /// Checks that other hosts can reach `listen`. A query cannot show that, because a collector on
    /// loopback answers its own host.
    fn check_listen(&self) -> anyhow::Result<()> {
        let Some(setting) = &self.config.collector.listen else { return Ok(()) };
        let lookup = async { tokio::time::timeout(DEADLINE, listen::resolve(setting)).await? };
        match exec::block_on(lookup) {
            Ok(address) => listen::check_reachable(setting, address),
            // Every host may have this setting, and only the collector's needs to know the name.
            Err(_) => Ok(()),
        }
    }

    fn ask_collector(&self) -> anyhow::Result<Reply<<LiveQuery as Query>::Answer>> {
        let collector = CollectorClient::new(&self.config.collector)?.context("it has no `url`")?;
        let query = LiveQuery { scope: Scope::default() };
        exec::block_on(collector.post(LiveQuery::ROUTE, &query, None, DEADLINE))
            .context("check `url` under [collector], and `systemctl status sgpu-collector` there")
    }

    /// Returns the collector's warnings about its own clock. If it does not answer, the check named
    /// `collector` reports that.
    pub(super) fn collectors_clock_faults(&self) -> Vec<String> {
        let mut warnings = self.ask_collector().map(|reply| reply.warnings).unwrap_or_default();
        // Warnings arrive as text, also from older collectors. `Timekeeper::describe` writes these.
        warnings.retain(|text| text.starts_with("the clock of") && text.contains("the collector"));
        warnings
    }

    pub(super) fn collector(&self) -> Outcome {
        self.check_listen()?;
        self.daemon_faults("collector", "")?;
        let settings = &self.config.collector;
        // Only root can read the key. Other users rely on the daemon's faults, checked above.
        if settings.urls().is_empty() {
            return Ok(None);
        }
        if settings.key_file.is_some() && !nix::unistd::geteuid().is_root() {
            return Ok(self.status().map(|_| "the daemon has no trouble with it".to_owned()));
        }
        let reply = self.ask_collector()?;
        let is_collectors_host = settings.listen.is_some() && !self.is_node;
        if is_collectors_host
            && let Some(warning) =
                reply.warnings.iter().find(|text| text.ends_with(REJECTED_ADVICE))
        {
            anyhow::bail!("{warning}");
        }
        if is_collectors_host
            && let Some(warning) =
                crate::render::missing_records_warning(&reply.coverage, self.config.timezone)
        {
            anyhow::bail!("{warning}. If a node is gone for good, run `sgpu admin retire NODE`");
        }
        Ok(Some(format!("it answers, for {}", counted(reply.answer.nodes.len() as u32, "node"))))
    }
}
