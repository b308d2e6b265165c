//! Decides what time it is when clocks disagree.
//!
//! A service keeps its own time, a [`Timebase`], which no step of the wall clock moves. It follows
//! a step when another host's clock agrees with it, or when the step has lasted and no other
//! clock contradicts it. A large jump that nobody has confirmed stays in doubt for a while.

use serde::{Deserialize, Serialize};

use super::timebase::Timebase;
use crate::model::{BootMs, Clocks, Millis, UnixMs};

/// Clocks that are closer than this show the same time. Asking another host can take that long.
pub const SAME_TIME: Millis = Millis::seconds(30);
/// MUNGE refuses hosts whose clocks are further apart, so no working cluster has them.
pub const MAX_SKEW: Millis = Millis::seconds(300);
/// How long a step must last to be followed when no other clock confirms it.
const STEP_MUST_LAST: Millis = Millis::seconds(20);
/// How long such a step must last if another host has confirmed the time from before it.
const STEP_MUST_LAST_IF_CONFIRMED: Millis = Millis::seconds(600);
/// A jump of up to this size is not doubted, since an ordinary reboot can take that long.
const MAX_TRUSTED_JUMP: Millis = Millis::HOUR;
/// The doubt lasts a hundredth of the jump, within these limits.
const MIN_DOUBT: Millis = Millis::seconds(600);
const MAX_DOUBT: Millis = Millis::DAY;

/// Whose clock was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Witness {
    /// A node's peer is the collector, and the collector's peers are the nodes.
    Peer,
    /// Slurm's controller outranks a peer, since every job's times come from it.
    Slurm,
}

/// What another service's clock showed at a moment.
#[derive(Clone, Copy, Debug)]
pub struct ClockReading {
    pub witness: Witness,
    pub time: UnixMs,
    pub read_at: BootMs,
    /// A service on this host shares our wall clock. So it can contradict a step, but it cannot
    /// confirm one.
    pub is_another_host: bool,
}

/// How far a service's time can be relied on. A daemon stores it with its records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Confidence {
    /// Another host's clock has shown the same time.
    pub is_confirmed: bool,
    /// How far the time has moved without confirmation. Moves in opposite directions cancel out.
    pub jump: Millis,
    pub jumped_at: BootMs,
}

impl Confidence {
    /// Returns the confidence after the time has moved, by a correction or while the machine was off.
    pub fn after_jump(self, by: Millis, now: BootMs) -> Self {
        Self { is_confirmed: false, jump: self.jump + by, jumped_at: now }
    }

    /// Returns how much longer the time is in doubt. Until then, nothing that cannot be undone may
    /// depend on it.
    pub fn doubt_left(self, now: BootMs) -> Option<Millis> {
        let size = self.jump.abs();
        let doubt = Millis(size.0 / 100).clamp(MIN_DOUBT, MAX_DOUBT);
        let left = self.jumped_at + doubt - now;
        if size > MAX_TRUSTED_JUMP && left > Millis::ZERO { Some(left) } else { None }
    }
}

/// The service's time should move.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Correction {
    pub by: Millis,
    /// When the wall clock last stepped.
    pub stepped_at: BootMs,
    /// Another host's clock shows the new time.
    pub is_witnessed: bool,
}

/// What a service's other threads know about its time.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServiceTime {
    pub timebase: Timebase,
    /// Why no report may be sent and no job cancelled by this time yet.
    pub doubt: Option<String>,
    /// What is wrong with this host's clock.
    pub faults: Vec<String>,
}

impl ServiceTime {
    /// Returns the time, or why it cannot be relied on.
    pub fn trusted(&self, now: BootMs) -> Result<UnixMs, String> {
        self.doubt.clone().map_or(Ok(self.timebase.at(now)), Err)
    }
}

#[derive(Debug)]
pub struct Timekeeper {
    pub confidence: Confidence,
    /// The wall clock as it has run since `wall_since`.
    wall: Timebase,
    wall_since: BootMs,
    /// The newest reading of each witness since the wall clock last stepped.
    readings: Vec<ClockReading>,
}

impl Timekeeper {
    pub fn new(confidence: Confidence, now: Clocks) -> Self {
        Self {
            confidence,
            wall: Timebase::start(now, UnixMs::EPOCH),
            wall_since: now.boot,
            readings: Vec::new(),
        }
    }

    pub fn add_reading(&mut self, reading: ClockReading) {
        if reading.read_at >= self.wall_since {
            self.readings.retain(|older| older.witness != reading.witness);
            self.readings.push(reading);
        }
    }

    /// Compares the clocks. This returns the same correction again until the time has moved.
    pub fn compare_clocks(&mut self, timebase: Timebase, now: Clocks) -> Option<Correction> {
        if (now.wall - self.wall.at(now.boot)).abs() > SAME_TIME {
            *self = Self::new(self.confidence, now);
        }
        if self.confidence.doubt_left(now.boot).is_none() {
            self.confidence.jump = Millis::ZERO;
        }
        let wall_lead = now.wall - timebase.at(now.boot);
        let has_stepped = wall_lead.abs() > SAME_TIME;
        let stepped_at = self.wall_since;

        let best =
            self.readings.iter().max_by_key(|reading| (reading.is_another_host, reading.witness));
        if let Some(reading) = best {
            let lead = reading.time - timebase.at(reading.read_at);
            let from_wall = (lead - wall_lead).abs();
            let shows_wall = has_stepped && from_wall < lead.abs() && from_wall <= MAX_SKEW;
            if reading.is_another_host && shows_wall {
                return Some(Correction { by: wall_lead, stepped_at, is_witnessed: true });
            }
            // While our wall clock agrees with our time, Slurm's may differ as much as MUNGE allows.
            let tolerance = if has_stepped { SAME_TIME } else { MAX_SKEW };
            let outranks_us = reading.is_another_host
                && reading.witness == Witness::Slurm
                && !self.confidence.is_confirmed;
            if outranks_us && lead.abs() > tolerance {
                return Some(Correction { by: lead, stepped_at, is_witnessed: true });
            }
            if reading.is_another_host && lead.abs() <= MAX_SKEW {
                self.confidence.is_confirmed |= lead.abs() <= SAME_TIME;
                self.confidence.jump = Millis::ZERO;
            }
            if !shows_wall {
                return None;
            }
        }
        let must_last =
            if self.confidence.is_confirmed { STEP_MUST_LAST_IF_CONFIRMED } else { STEP_MUST_LAST };
        if has_stepped && now.boot - stepped_at >= must_last {
            return Some(Correction { by: wall_lead, stepped_at, is_witnessed: false });
        }
        None
    }

    /// True while Slurm's clock could show something new. In a healthy cluster that is only so
    /// just after the service starts.
    pub fn needs_slurm(&self, timebase: Timebase, now: Clocks) -> bool {
        let is_wall_off = (now.wall - timebase.at(now.boot)).abs() > SAME_TIME;
        match self.slurm_lead(timebase) {
            Some(lead) => is_wall_off || lead.abs() > SAME_TIME,
            None => is_wall_off || !self.confidence.is_confirmed,
        }
    }

    /// True in the first moments of a step that may yet move all the records.
    pub fn may_follow_step(&self, timebase: Timebase, now: Clocks) -> bool {
        let has_stepped = (now.wall - timebase.at(now.boot)).abs() > SAME_TIME;
        let is_recent = now.boot - self.wall_since <= STEP_MUST_LAST + SAME_TIME;
        has_stepped && is_recent && !self.confidence.is_confirmed
    }

    pub fn has_read_slurm(&self) -> bool {
        self.readings.iter().any(|reading| reading.witness == Witness::Slurm)
    }

    fn slurm_lead(&self, timebase: Timebase) -> Option<Millis> {
        let slurm = self.readings.iter().find(|reading| reading.witness == Witness::Slurm)?;
        Some(slurm.time - timebase.at(slurm.read_at))
    }

    /// `host` names the machine in a sentence, such as "this node".
    pub fn describe(&self, timebase: Timebase, now: Clocks, host: &str) -> ServiceTime {
        let wall_lead = now.wall - timebase.at(now.boot);
        let slurm_lead = self.slurm_lead(timebase);
        let mut faults = Vec::new();
        if wall_lead.abs() > SAME_TIME {
            let reason = if slurm_lead.is_some_and(|lead| lead.abs() <= SAME_TIME) {
                "sgpu keeps Slurm's time"
            } else {
                "sgpu keeps its own time until another clock agrees, \
                 or the change has lasted for some time"
            };
            faults.push(format!(
                "the clock of {host} has stepped or is wrong: \
                 it is {} the time in sgpu's records. {reason}. Check NTP",
                wall_lead.to_lead_text()
            ));
        }
        if let Some(lead) = slurm_lead.filter(|lead| lead.abs() > SAME_TIME) {
            // Each message is about this host, so that one offset is not both "ahead" and "behind".
            let own_time = if wall_lead.abs() > SAME_TIME {
                "the clock of the sgpu service on"
            } else {
                "the clock of"
            };
            faults.push(format!(
                "{own_time} {host} is {} the clock of Slurm's controller. Check NTP on both",
                (Millis::ZERO - lead).to_lead_text()
            ));
        }
        let doubt = self.confidence.doubt_left(now.boot).map(|left| {
            format!(
                "the time on {host} has jumped by {}, and no other host has confirmed it. \
                 For at most {} more, the skipped time is not counted as capacity, \
                 and reports and the idle policy wait",
                self.confidence.jump.abs().to_long_text(),
                left.to_long_text()
            )
        });
        ServiceTime { timebase, doubt, faults }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWN: Timebase = Timebase { origin: UnixMs(1_800_000_000_000) };
    const HOUR: i64 = 3600;

    fn clocks(boot_seconds: i64, wall_lead_seconds: i64) -> Clocks {
        let boot = BootMs(boot_seconds * 1000);
        Clocks { wall: OWN.at(boot) + Millis::seconds(wall_lead_seconds), boot }
    }

    #[test]
    fn a_step_is_followed_only_when_it_is_witnessed_or_has_lasted() {
        use Witness::{Peer, Slurm};
        // A witness is its kind, whether it is another host, and its lead.
        for (case, was_confirmed, step, lasted, witness, expected) in [
            ("a brief step", false, HOUR, 12, None, None),
            ("a lasting step", false, HOUR, 20, None, Some((HOUR, false))),
            ("a lasting step back", false, -HOUR, 20, None, Some((-HOUR, false))),
            ("after a confirmed time", true, HOUR, 599, None, None),
            ("and much longer", true, HOUR, 600, None, Some((HOUR, false))),
            ("Slurm contradicts it", false, HOUR, 9999, Some((Slurm, true, 1)), None),
            ("a peer here contradicts it", false, HOUR, 9999, Some((Peer, false, 0)), None),
            ("a peer agrees", true, HOUR, 1, Some((Peer, true, HOUR + 2)), Some((HOUR, true))),
            ("Slurm on this host agrees", false, HOUR, 12, Some((Slurm, false, HOUR)), None),
            ("wrong from the start", false, 0, 1, Some((Slurm, true, HOUR)), Some((HOUR, true))),
            ("only Slurm has stepped", true, 0, 9999, Some((Slurm, true, HOUR)), None),
            ("only a peer differs", false, 0, 9999, Some((Peer, true, HOUR)), None),
            ("a skew that MUNGE allows", false, 0, 9999, Some((Slurm, true, 100)), None),
        ] {
            let confidence = Confidence { is_confirmed: was_confirmed, ..Confidence::default() };
            let mut keeper = Timekeeper::new(confidence, clocks(0, 0));
            assert_eq!(keeper.compare_clocks(OWN, clocks(100, step)), None, "{case}");
            if let Some((witness, is_another_host, lead)) = witness {
                let then = clocks(101, lead);
                keeper.add_reading(ClockReading {
                    witness,
                    time: then.wall,
                    read_at: then.boot,
                    is_another_host,
                });
            }
            let correction = keeper.compare_clocks(OWN, clocks(100 + lasted, step));
            let found = correction.map(|found| (found.by.0 / 1000, found.is_witnessed));
            assert_eq!(found, expected, "{case}");
        }
    }

    #[test]
    fn a_large_jump_is_doubted_until_it_is_undone_or_has_lasted() {
        let jump =
            |days: i64| Confidence::default().after_jump(Millis::seconds(days * 86_400), BootMs(0));
        assert_eq!(jump(100).doubt_left(BootMs(0)), Some(Millis::DAY));
        assert_eq!(jump(-800).doubt_left(BootMs(0)), Some(Millis::DAY));
        assert_eq!(jump(800).doubt_left(BootMs(Millis::DAY.0)), None);
        let undone = jump(1).after_jump(Millis::seconds(-86_400), BootMs(5));
        assert_eq!(undone.doubt_left(BootMs(5)), None);
    }
}
