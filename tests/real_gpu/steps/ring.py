"""Steps 2 and 3: what the driver's ring of utilization samples holds, and whether it is true."""

from __future__ import annotations

from statistics import median

from .. import series
from ..bench import Bench, Job
from ..load import Span
from ..nvml import Device, NvmlError
from ..plan import IDLE, JOB_PATTERNS, MILLISECOND_BURSTS, STEADY, limits_for
from ..recorders import RingPoll
from ..report import Step, shown

# sgpu reads the ring this often, so the ring must reach at least as far back.
POLL_SECONDS = 5
SECONDS_A_DAY = 86400
# Over a shorter time, the noise in the polls' timing hides any drift.
LEAST_SECONDS_FOR_DRIFT = 120


def dump(step: Step, bench: Bench, when: str) -> None:
    """Saves the whole ring as the driver gives it, and asks for samples after its newest one."""

    def read(device: Device) -> dict[str, object]:
        samples: list[tuple[int, float]] = []
        try:
            samples = device.ring()
            newest = max((stamp for stamp, _ in samples), default=0)
            again = device.ring(after=newest)
            repeated = sum(stamp <= newest for stamp, _ in again)
            answer = f"{len(again) - repeated} new and {repeated} old samples"
        except NvmlError as error:
            answer = error.name
        return {"samples": samples, "answer_for_newer": answer}

    step.data[when] = found = bench.ask(read)
    step.note(f"Asked for newer samples {when}, the driver gave {found['answer_for_newer']}.")


def describe(step: Step, bench: Bench) -> None:
    polls = bench.ring.complete_rows()
    errors = sorted({poll.error for poll in polls if poll.error})
    if errors:
        step.fail(f"nvmlDeviceGetSamples gave {', '.join(errors)}.")
    steady = bench.longest_job(STEADY).load.span
    # The first samples of a load may follow a pause in the ring.
    loaded = _during(polls, Span(steady.start + 1, steady.end))
    gaps = series.ring_gaps(loaded)
    if not gaps:
        step.fail("The ring took no samples under load.")
        return

    length, spacing = max(poll.length for poll in polls), median(gaps)
    step.data.update(length=length, spacing_seconds=spacing)
    step.note(
        f"It held up to {length} samples, {1000 * spacing:.0f} ms apart "
        f"({1000 * min(gaps):.0f} to {1000 * max(gaps):.0f} ms)."
    )
    if length * spacing < POLL_SECONDS:
        step.fail(f"It reaches back only {length * spacing:.1f} s, and sgpu needs {POLL_SECONDS}.")
    is_ordered = all(poll.is_oldest_first for poll in polls)
    step.note(f"The oldest sample {'comes' if is_ordered else 'does not always come'} first.")
    values = [percent for poll in polls for _, percent in poll.new_samples]
    if not all(0 <= percent <= 100 for percent in values):
        step.fail(f"It has values from {min(values)} to {max(values)}, which are no percentages.")

    _describe_clock(step, polls)
    idle = bench.longest_job(IDLE).span
    late_in_idle = _during(polls, Span(idle.middle, idle.end))
    step.data["fills_when_idle"] = fills = any(poll.new_samples for poll in late_in_idle)
    step.note(f"It {'fills' if fills else 'stops'} while the GPU is idle.")


def _during(polls: list[RingPoll], window: Span) -> list[RingPoll]:
    return [poll for poll in polls if window.start <= poll.at <= window.end]


def _describe_clock(step: Step, polls: list[RingPoll]) -> None:
    fresh = [poll for poll in polls if poll.new_samples]
    ahead = max(poll.new_samples[-1][0] / 1e6 - poll.unix_time for poll in fresh)
    step.data["seconds_ahead_of_unix_time"] = ahead
    if abs(ahead) < 365 * SECONDS_A_DAY:
        step.note(f"Its timestamps are Unix time {ahead:+.3f} s.")
    else:
        step.note("Its timestamps are not Unix time. They may count from boot.")

    count = max(len(fresh) // 10, 1)
    first, last = fresh[:count], fresh[-count:]
    early, late = series.ring_offset(first), series.ring_offset(last)
    seconds = last[0].at - first[0].at
    if early is not None and late is not None and seconds >= LEAST_SECONDS_FOR_DRIFT:
        step.data["drift_seconds_a_day"] = drift = (early - late) / seconds * SECONDS_A_DAY
        step.note(f"Its clock drifts by about {drift:+.0f} s a day.")


def compare(step: Step, bench: Bench) -> None:
    polls = bench.ring.complete_rows()
    step.note(f"{'Utilization in %':<22}{'true':>7}{'ring':>7}{'gauge at 5 s':>14}")
    for pattern in JOB_PATTERNS:
        with step.attempt():
            _compare_job(step, bench, polls, bench.longest_job(pattern))
    _tell_means_from_instants(step, bench, polls)


def _compare_job(step: Step, bench: Bench, polls: list[RingPoll], job: Job) -> None:
    true, ring = bench.true_percent(job.span), series.ring_percent(polls, job.span)
    gauge = series.gauge_percent(polls, job.span, POLL_SECONDS)
    step.data[job.name] = {"true": true, "ring": ring, "gauge": gauge}
    step.note(f"{job.name:<22}{true:>7.1f}{shown(ring):>7}{shown(gauge):>14}")
    if ring is None:
        step.fail(f'The ring has no samples near the job "{job.name}".')
    elif abs(ring - true) > limits_for(job.planned_seconds).utilization_points:
        step.fail(f'The ring reads {ring:.1f}% for the job "{job.name}", and not {true:.1f}%.')


def _tell_means_from_instants(step: Step, bench: Bench, polls: list[RingPoll]) -> None:
    """While the GPU is busy for a part of each sample, a mean is never 0 or 100."""
    load = bench.longest_job(MILLISECOND_BURSTS).load
    partly_busy = [
        level.percent
        for level in series.ring_levels(polls, load.span)
        if load.span.contains(level.span)
        and 0.1 <= load.busy_seconds(level.span) / level.span.seconds <= 0.9
    ]
    if not partly_busy:
        step.fail("The ring has no sample from the 30 ms bursts.")
        return
    extreme = sum(percent <= 1 or percent >= 99 for percent in partly_busy)
    step.note(f"{extreme} of {len(partly_busy)} samples of the 30 ms bursts read 0% or 100%.")
    if extreme > len(partly_busy) / 2:
        step.fail("The samples are instants, and not means. sgpu will misjudge short bursts.")
