//! What an admin is told of a bad node.

use super::{BadNode, Symptom};

impl BadNode {
    /// The comparison, and how sure it is.
    pub fn evidence(&self) -> String {
        let Self { percent_here: here, percent_elsewhere: elsewhere, .. } = self;
        let comparison = match self.symptom {
            Symptom::Failures => format!("Jobs fail here {here:.0}% of the time"),
            Symptom::Slowness => format!("Jobs here run at {here:.0}% utilization"),
        };
        let odds = ["100", "1,000", "10,000", "100,000", "a million"];
        let passed = (3..=6).filter(|power| self.chance < 0.1_f64.powi(*power)).count();
        format!(
            "{comparison}, against {elsewhere:.0}% for the same users' jobs on other nodes with \
             this type of GPU ({} jobs of {} users). The chance that luck would do this to any \
             node is below 1 in {}.",
            self.compared_runs, self.users, odds[passed]
        )
    }

    pub fn advice(&self) -> &'static str {
        match self.symptom {
            Symptom::Failures => {
                "Read the output of some failed jobs, and check the node's mounts, disk space, \
                 driver and network."
            }
            Symptom::Slowness => {
                "Compare the node's CPU clocks, PCIe links, storage and network with those of its \
                 neighbours."
            }
        }
    }
}
