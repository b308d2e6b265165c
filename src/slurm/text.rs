//! Parses single values as Slurm prints them. A word such as `N/A` or `UNLIMITED` gives `None`.

use super::unknown;
use crate::model::{JobState, Mib, Millis, UnixMs};

pub fn word(text: &str) -> Option<String> {
    (!matches!(text, "" | "(null)" | "N/A" | "None assigned")).then(|| text.to_owned())
}

/// Parses seconds since 1970, which Slurm prints under `SLURM_TIME_FORMAT=%s`.
pub fn instant(text: &str) -> Option<UnixMs> {
    text.parse()
        .ok()
        .map(UnixMs::from_seconds)
        .filter(|at| UnixMs::EPOCH < *at && *at < UnixMs::NEVER)
}

/// Parses `[D-][HH:]MM:SS[.fff]`.
pub fn duration(text: &str) -> Option<Millis> {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let parts: Vec<f64> = clock.split(':').map(|part| part.parse().ok()).collect::<Option<_>>()?;
    let seconds = parts.iter().fold(0.0, |sum, part| sum * 60.0 + part);
    let total = f64::from(days.parse::<u32>().ok()?) * 86_400.0 + seconds;
    matches!(parts.len(), 2 | 3).then(|| Millis((total * 1000.0).round() as i64))
}

/// This is far above any real size or count, and low enough that sums cannot overflow.
const MAX_NUMBER: f64 = 1e13;

/// Each of these suffixes stands for 1024 times the one before it.
const SUFFIXES: [&str; 6] = ["", "K", "M", "G", "T", "P"];

/// Parses a number with an optional suffix. `unit` is the suffix of the result's unit, which is
/// also that of a number without a suffix.
fn scaled(text: &str, unit: &str) -> Option<f64> {
    // Before 21.08 a request ends in `c` (for each CPU) or `n` (for each node).
    let text = text.strip_suffix(['c', 'n']).unwrap_or(text);
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let suffix = text[number.len()..].to_ascii_uppercase();
    let power_of = |suffix: &str| SUFFIXES.iter().position(|known| *known == suffix);
    let power =
        if suffix.is_empty() { 0 } else { power_of(&suffix)? as i32 - power_of(unit)? as i32 };
    Some(number.parse::<f64>().ok()? * 1024_f64.powi(power))
        .filter(|size| (0.0..MAX_NUMBER).contains(size))
}

pub fn memory(text: &str) -> Option<Mib> {
    scaled(text, "M").map(|mib| Mib(mib.round() as i64))
}

pub fn count(text: &str) -> Option<u64> {
    scaled(text, "").map(|count| count as u64)
}

/// Parses a job state from squeue or sacct. `Requeued` is returned as it is: in sacct it ends a
/// run, but in squeue it means that the job is waiting.
pub fn state(text: &str) -> Option<JobState> {
    let word = text.split(' ').next().filter(|word| !word.is_empty())?;
    let Some(shown) = JobState::from_word(word) else {
        unknown::log_once("job state", word);
        return None;
    };
    Some(match shown {
        JobState::Resizing | JobState::Signaling | JobState::Stopped => JobState::Running,
        JobState::StageOut => JobState::Completing,
        JobState::RequeueHold
        | JobState::RequeueFed
        | JobState::SpecialExit
        | JobState::ReservationDeleted
        | JobState::Expediting => JobState::Pending,
        _ => shown,
    })
}

/// The short form that `squeue -t` takes.
fn state_code(state: JobState) -> Option<&'static str> {
    Some(match state {
        JobState::Pending => "PD",
        JobState::Running => "R",
        JobState::Suspended => "S",
        JobState::Completing => "CG",
        JobState::Completed => "CD",
        JobState::Cancelled => "CA",
        JobState::Failed => "F",
        JobState::Timeout => "TO",
        JobState::NodeFail => "NF",
        JobState::Preempted => "PR",
        JobState::BootFail => "BF",
        JobState::Deadline => "DL",
        JobState::OutOfMemory => "OOM",
        JobState::Requeued => "RQ",
        JobState::Configuring => "CF",
        JobState::Resizing => "RS",
        JobState::Signaling => "SI",
        JobState::Stopped => "ST",
        JobState::StageOut => "SO",
        JobState::RequeueHold => "RH",
        JobState::RequeueFed => "RF",
        JobState::SpecialExit => "SE",
        JobState::ReservationDeleted => "RD",
        JobState::Expediting => return None,
    })
}

/// Parses a state as users type it: its name or its code, in any case.
pub fn state_from_flag(text: &str) -> Result<JobState, String> {
    let text = text.trim().to_ascii_uppercase();
    let by_code = JobState::ALL.iter().copied().find(|state| state_code(*state) == Some(&text));
    JobState::from_word(&text).or(by_code).ok_or_else(|| {
        let describe = |state: &JobState| match state_code(*state) {
            Some(code) => format!("{} ({code})", state.word()),
            None => state.word().to_owned(),
        };
        let all: Vec<String> = JobState::ALL.iter().map(describe).collect();
        format!("give one of {}", all.join(", "))
    })
}

/// Parses a size as sbatch does: it is in MiB unless it has a unit.
pub fn memory_from_flag(text: &str) -> Result<Mib, &'static str> {
    memory(text.trim().trim_end_matches(['b', 'B']).trim_end_matches('i'))
        .filter(|size| size.0 > 0)
        .ok_or("give a size such as 64G or 500M")
}

/// Parses a time limit as sbatch does: `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`.
pub fn time_from_flag(text: &str) -> Result<Millis, &'static str> {
    // `duration` needs the seconds, and after a day count it needs the minutes too.
    let colons = text.matches(':').count();
    let colons_needed: usize = if text.contains('-') { 2 } else { 1 };
    let missing_parts = colons_needed.saturating_sub(colons);
    duration(&format!("{text}{}", ":00".repeat(missing_parts)))
        .filter(|time| *time > Millis::ZERO)
        .ok_or("give minutes, or a time such as 4:00:00 or 2-12")
}

/// Returns `STATUS:SIGNAL`. squeue 22.05 prints a raw wait status in place of that.
pub fn exit_code(text: &str) -> Option<String> {
    match text.split_once(':') {
        Some((status, signal)) => {
            Some(format!("{}:{}", status.parse::<u32>().ok()?, signal.parse::<u32>().ok()?))
        }
        None => text.parse::<u16>().ok().map(|wait| format!("{}:{}", wait >> 8, wait & 0x7f)),
    }
}

/// Splits at commas, except those inside `[]` or `()`.
pub fn split_outside_brackets(text: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    let at_comma = move |c: char| {
        match c {
            '[' | '(' => depth += 1,
            ']' | ')' => depth -= 1,
            _ => {}
        }
        c == ',' && depth == 0
    };
    text.split(at_comma).map(str::trim).filter(|part| !part.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_and_words_for_none_are_not() {
        for (text, ms) in [
            ("2:43", 163_000),
            ("3:41:00", 13_260_000),
            ("7-15:37:35", 661_055_000),
            ("35:45.828", 2_145_828),
        ] {
            assert_eq!(duration(text), Some(Millis(ms)), "{text}");
        }
        for (text, mib) in [
            ("32G", 32_768),
            ("62.50G", 64_000),
            ("512000", 512_000),
            ("2048K", 2),
            ("5000Mc", 5000),
            ("3Gn", 3072),
        ] {
            assert_eq!(memory(text), Some(Mib(mib)), "{text}");
        }
        for text in ["UNLIMITED", "Partition_Limit", "INVALID", "None", "Unknown", "N/A", "NaN", ""]
        {
            assert_eq!((duration(text), instant(text), memory(text)), (None, None, None), "{text}");
        }
        assert_eq!(
            ["90", "1:30", "1:30:00", "2-12", "0-1:30"]
                .map(|text| time_from_flag(text).unwrap().0 / 1000),
            [5400, 90, 5400, 216_000, 5400]
        );
        assert_eq!(state("CANCELLED by 1060117917"), Some(JobState::Cancelled));
        assert_eq!(
            ["768", "15", "3:0"].map(|text| exit_code(text).unwrap()),
            ["3:0", "0:15", "3:0"]
        );
        assert_eq!(
            ["oom", "To", "requeued"].map(|text| state_from_flag(text).unwrap()),
            [JobState::OutOfMemory, JobState::Timeout, JobState::Requeued]
        );
    }
}
