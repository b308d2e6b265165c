//! Keeps the records' dates right when the clock is corrected.
//!
//! Within one boot, the records are exact relative to each other. Only the origin, which came from
//! one reading of the wall clock, can be wrong. An *era* is the time since that origin was chosen.
//! If the origin was wrong, the whole era moves. If it was right and time was really skipped, as
//! when a virtual machine is paused, a new era begins after a gap.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{CommitMode, Recorder, parse_setting};
use crate::accounting::redating::{self, Redating, Shift};
use crate::accounting::timebase::Timebase;
use crate::accounting::timekeeper::{Confidence, Correction};
use crate::model::{BootMs, Clocks, Millis, Span, UnixMs};
use crate::store::Store;

/// An era that is older than this moves forward as a whole only if another host confirms that.
const MAX_YOUNG_ERA: Millis = Millis::DAY;
/// Moving more records than this would stall the recording. `sgpu admin check --repair` can.
const MAX_MOVE: Millis = Millis(7 * Millis::DAY.0);
/// One commit records the capacity of at most this much of a gap.
const MAX_GAP_PER_COMMIT: Millis = Millis(7 * Millis::DAY.0);
/// The start of 2025. A clock that reads less has been reset, and no record moves back to it.
const EARLIEST_PLAUSIBLE: UnixMs = UnixMs(1_735_689_600_000);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Dating {
    pub confidence: Confidence,
    era_start: UnixMs,
    /// Another host has confirmed the dates up to here.
    confirmed_until: UnixMs,
    /// Skipped time whose capacity is not recorded yet.
    pub gaps: Vec<Span>,
    pushed_back: Option<PushedBack>,
}

/// Earlier eras that had to move back to make room for this one. If this era's clock turns out to
/// be the wrong one, they return by exactly that distance.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct PushedBack {
    start: UnixMs,
    distance: Millis,
}

/// The time that a daemon starts with.
pub struct StartingTime {
    pub timebase: Timebase,
    pub dating: Dating,
    pub previous_boot: Option<BootTimebase>,
}

/// The timebase of one boot, as the store has it.
pub struct BootTimebase {
    pub boot_id: String,
    pub timebase: Timebase,
}

/// Says that the records after `gap` move by `by`.
struct MovePlan {
    gap: Span,
    by: Millis,
}

impl StartingTime {
    /// `recorded` is the end of what the store has, or now in a new one.
    pub fn load(store: &Store, now: Clocks, boot_id: &str, recorded: UnixMs) -> Result<Self> {
        let stored = store.setting("clock")?.and_then(|text| {
            let (boot_id, origin) = text.split_once(' ')?;
            let timebase = Timebase { origin: origin.parse().ok()? };
            Some(BootTimebase { boot_id: boot_id.to_owned(), timebase })
        });
        let dating: Option<Dating> =
            store.setting("dating")?.and_then(|json| parse_setting("dating", &json));
        if let Some(BootTimebase { boot_id: stored_boot, timebase }) = &stored
            && stored_boot == boot_id
            && timebase.at(now.boot) >= recorded
        {
            let new = || Dating { era_start: timebase.at(now.boot), ..Dating::default() };
            return Ok(Self {
                timebase: *timebase,
                dating: dating.unwrap_or_else(new),
                previous_boot: None,
            });
        }
        let timebase = Timebase::start(now, recorded + Millis(1));
        let gap = Span::new(recorded, timebase.at(now.boot));
        let mut dating = dating.unwrap_or_default();
        dating.confidence = dating.confidence.after_jump(gap.len(), now.boot);
        dating.era_start = gap.end;
        dating.add_gap(gap);
        let previous_boot = stored.filter(|stored| stored.boot_id != boot_id);
        Ok(Self { timebase, dating, previous_boot })
    }
}

impl Dating {
    pub(super) fn save(&self, store: &Store, boot_id: &str, timebase: Timebase) -> Result<()> {
        store.put_setting("clock", &format!("{boot_id} {}", timebase.origin))?;
        store.put_setting("dating", &serde_json::to_string(self)?)
    }

    fn add_gap(&mut self, gap: Span) {
        self.gaps.retain(|other| other.within(gap).is_empty());
        self.gaps.push(gap);
        self.gaps.retain(|gap| !gap.is_empty());
    }

    /// Returns true while a report would lack the capacity of more time than a reboot takes.
    pub fn has_long_gap(&self) -> bool {
        self.gaps.iter().any(|gap| gap.len() > Millis::HOUR)
    }

    /// `confirmed_until` advances by whole hours, so that the stored value seldom changes.
    pub(super) fn note_progress(&mut self, read_until: UnixMs) {
        if self.confidence.is_confirmed || read_until - self.era_start >= MAX_YOUNG_ERA {
            // This era's clock was the right one, so the earlier eras stay where they are.
            self.pushed_back = None;
        }
        if self.confidence.is_confirmed {
            self.confirmed_until = read_until.floor(Millis::HOUR).max(self.era_start + Millis(1));
        }
    }

    /// Removes and returns the next part of a gap, unless the time is in doubt.
    pub(super) fn take_gap_to_record(&mut self, now: BootMs) -> Option<Span> {
        if self.confidence.doubt_left(now).is_some() {
            return None;
        }
        let gap = self.gaps.pop()?;
        let cut = (gap.start + MAX_GAP_PER_COMMIT).min(gap.end);
        self.add_gap(Span::new(cut, gap.end));
        Some(Span::new(gap.start, cut))
    }
}

impl Recorder {
    /// Returns how far the time has moved, which may be only a first part of the correction. This
    /// recorder is then out of date, and must be opened again. Returns `None`, and changes nothing,
    /// if the records cannot move back that far.
    pub fn redate(&mut self, correction: Correction, now: BootMs) -> Result<Option<Millis>> {
        let mut uptime = self.store.uptime_spans(self.epoch.id)?;
        uptime.extend(self.uptime.iter().map(|unstored| unstored.span));
        let plan = if correction.by < Millis::ZERO {
            self.plan_move_back(correction, &uptime)
        } else {
            Some(self.plan_move_forward(correction, &uptime)?)
        };
        let Some(MovePlan { gap, by }) = plan else { return Ok(None) };
        self.commit(CommitMode::Everything)?;

        // Hooks from before the daemon's start move too, as far back as the boot.
        let since = gap.end.min(self.timebase.origin).max(gap.start + Millis(1));
        let redating = Redating(vec![Shift { since, by }]);
        let timebase = Timebase { origin: self.timebase.origin + by };
        let mut dating = self.dating.clone();
        dating.era_start = dating.era_start.max(gap.end).max(since) + by;
        let pushed_before =
            self.dating.pushed_back.map_or(Millis::ZERO, |earlier| earlier.distance);
        let pushed = PushedBack { start: gap.end + by, distance: pushed_before - by };
        let moves_earlier_eras = gap.end < self.dating.era_start;
        dating.pushed_back =
            (moves_earlier_eras && pushed.distance > Millis::ZERO).then_some(pushed);
        dating.confirmed_until = dating.confirmed_until.min(gap.start);
        dating.confidence = if correction.is_witnessed {
            Confidence { is_confirmed: true, ..Confidence::default() }
        } else {
            dating.confidence.after_jump(by, now)
        };
        dating.gaps.retain(|old| old.within(gap).is_empty());
        for old in &mut dating.gaps {
            if old.start >= since {
                *old = redating.span(*old);
            }
        }
        if gap.start > UnixMs::EPOCH {
            dating.add_gap(Span::new(gap.start, gap.end + by));
        }
        self.store.write(|| {
            self.store.redate(&self.epoch, &redating, &dating.gaps)?;
            dating.save(&self.store, &self.boot_id, timebase)
        })?;
        Ok(Some(by))
    }

    fn plan_move_back(&self, correction: Correction, uptime: &[Span]) -> Option<MovePlan> {
        let distance = Millis::ZERO - correction.by;
        let gap = redating::room_to_move_back(
            uptime,
            self.dating.era_start,
            self.former_names_end,
            distance,
        )?;
        let is_allowed = self.can_move_from(gap.end)
            && self.read_until + correction.by >= EARLIEST_PLAUSIBLE
            && (correction.is_witnessed || gap.end >= self.dating.confirmed_until);
        is_allowed.then_some(MovePlan { gap, by: Millis::ZERO - distance.min(gap.len()) })
    }

    fn plan_move_forward(&self, correction: Correction, uptime: &[Span]) -> Result<MovePlan> {
        let era_start = self.dating.era_start;
        let is_confirmed = self.dating.confidence.is_confirmed;
        let is_young = self.read_until - era_start < MAX_YOUNG_ERA || correction.is_witnessed;
        if !is_confirmed && is_young && self.can_move_from(era_start) {
            if let Some(PushedBack { start, distance }) = self.dating.pushed_back
                && self.can_move_from(start)
            {
                let gap = redating::gap_before(uptime, start, self.former_names_end);
                return Ok(MovePlan { gap, by: distance.min(correction.by) });
            }
            let gap = redating::gap_before(uptime, era_start, self.former_names_end);
            return Ok(MovePlan { gap, by: correction.by });
        }
        let mut at = self
            .timebase
            .at(correction.stepped_at)
            .clamp(era_start, self.read_until.max(era_start));
        // Running jobs held their GPUs through the skipped time only if another host saw it pass.
        // Otherwise the gap goes to the last moment at which the node was idle.
        if !(is_confirmed && correction.is_witnessed) {
            let earliest = era_start.max(self.read_until - MAX_MOVE).max(self.epoch.samples_from);
            at = self.store.last_idle_moment(self.epoch.id, earliest, at)?.unwrap_or(at);
        }
        Ok(MovePlan { gap: Span::new(at - Millis(1), at), by: correction.by })
    }

    fn can_move_from(&self, at: UnixMs) -> bool {
        at >= self.read_until - MAX_MOVE && at >= self.epoch.samples_from
    }
}
