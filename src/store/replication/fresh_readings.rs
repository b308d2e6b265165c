//! The idle policy's requests that some nodes report more often. They are kept in the database, so
//! that they reach whichever collector a node reports to.

use anyhow::Result;

use crate::model::{Millis, UnixMs};
use crate::store::Store;

impl Store {
    /// Makes the collectors ask these nodes to report every second until a moment.
    pub fn want_fresh_readings(
        &self,
        cluster: &str,
        nodes: &[String],
        until: UnixMs,
    ) -> Result<()> {
        self.write(|| {
            for node in nodes {
                self.put_setting(&fresh_key(cluster, node), &until.to_string())?;
            }
            Ok(())
        })
    }

    pub fn wants_fresh_readings(&self, cluster: &str, node: &str, now: UnixMs) -> Result<bool> {
        let until = self.numeric_setting(&fresh_key(cluster, node))?.map(UnixMs);
        // A moment that is further ahead was written under a wrong clock.
        Ok(until.is_some_and(|until| now < until && until < now + Millis::HOUR))
    }
}

fn fresh_key(cluster: &str, node: &str) -> String {
    format!("fresh_readings_until_ms {cluster} {node}")
}
