//! What each job's processes did on a shared device between two polls.

use std::collections::BTreeMap;

use crate::model::{DeviceReading, Metric, Mib, Pid, RawJobId};

/// Who a GPU process belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tenant {
    Job(RawJobId),
    /// The process belongs to no job.
    Foreign,
    /// The process has exited, or it works for other processes, as the MPS server does.
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tenancy {
    utilization_by_job: BTreeMap<RawJobId, f64>,
    /// All the work on the device is accounted for, so any other job did none.
    is_explained: bool,
    memory: Option<BTreeMap<RawJobId, Option<Mib>>>,
}

impl Tenancy {
    pub fn of(reading: &DeviceReading, tenant: impl Fn(Pid) -> Tenant) -> Self {
        let means = reading.means.iter().filter(|mean| mean.metric == Metric::Utilization);
        let busy = means.map(|mean| mean.value > 0.0).max();
        let mut tenancy = Self {
            is_explained: match &reading.process_use {
                Some(active) => !active.is_empty() || busy != Some(true),
                None => busy == Some(false),
            },
            ..Self::default()
        };
        for (pid, part) in reading.process_use.iter().flatten() {
            match tenant(*pid) {
                Tenant::Job(job) => *tenancy.utilization_by_job.entry(job).or_default() += part,
                Tenant::Foreign => {}
                Tenant::Unknown => tenancy.is_explained = false,
            }
        }
        tenancy.memory = reading.processes.as_ref().map(|processes| {
            let mut memory = BTreeMap::new();
            for process in processes {
                if let Tenant::Job(job) = tenant(process.pid) {
                    let sum = memory.entry(job).or_insert(Some(Mib(0)));
                    *sum = sum.zip(process.memory).map(|(sum, more)| Mib(sum.0 + more.0));
                }
            }
            memory
        });
        tenancy
    }

    /// Returns a job's utilization, in thousandths of the device.
    pub fn utilization(&self, job: RawJobId) -> Option<f64> {
        match self.utilization_by_job.get(&job) {
            Some(part) => Some(part.min(1000.0)),
            None if self.is_explained => Some(0.0),
            None => None,
        }
    }

    pub fn memory(&self, job: RawJobId) -> Option<Mib> {
        self.memory.as_ref()?.get(&job).copied().unwrap_or(Some(Mib(0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::accounting::inventory::tests::cards;
    use crate::model::{BootMs, IntervalMean};

    #[test]
    fn a_job_reads_zero_only_when_all_the_work_is_explained() {
        let tenant =
            |pid: Pid| [Tenant::Job(RawJobId(1)), Tenant::Foreign, Tenant::Unknown][pid.0 as usize];
        for (case, card, active, expected) in [
            ("one job works", 400.0, Some(vec![(0, 400.0)]), [Some(400.0), Some(0.0)]),
            ("a foreign process works", 400.0, Some(vec![(1, 400.0)]), [Some(0.0), Some(0.0)]),
            ("the MPS server works", 400.0, Some(vec![(2, 400.0)]), [None, None]),
            ("busy, and nobody named", 400.0, Some(vec![]), [None, None]),
            ("no figures by process", 400.0, None, [None, None]),
            ("no figures by process, on an idle card", 0.0, None, [Some(0.0), Some(0.0)]),
        ] {
            let mut reading = cards(&[("a", 0, 0)]).remove(0).card;
            reading.means = vec![IntervalMean {
                metric: Metric::Utilization,
                from: BootMs(0),
                to: BootMs(1),
                value: card,
                gauge: false,
            }];
            reading.process_use =
                active.map(|list| list.into_iter().map(|(pid, part)| (Pid(pid), part)).collect());
            let tenancy = Tenancy::of(&reading, tenant);
            assert_eq!([1, 2].map(|job| tenancy.utilization(RawJobId(job))), expected, "{case}");
        }
    }
}
