"""Step 7: whether the counters of throttled time are in nanoseconds, as sgpu assumes."""

from __future__ import annotations

from ..bench import Bench
from ..plan import STEADY
from ..recorders import ThrottlePoll
from ..report import Step

# Growth is measured over this many polls, and a counter may be this late in being updated.
POLLS_APART = 10
LATE_SECONDS = 1.5
SAME_COUNTERS = (("field 74", "power violation"), ("field 75", "thermal violation"))


def compare(step: Step, bench: Bench) -> None:
    polls = bench.throttle.complete_rows()
    load = bench.longest_job(STEADY).load.span
    loaded = [poll for poll in polls if load.start <= poll.before and poll.after <= load.end]
    if len(loaded) < 2:
        step.fail("The counters were not read under full load.")
        return
    seconds = loaded[-1].after - loaded[0].before
    grown = {name: _growth(name, loaded[0], loaded[-1]) for name in loaded[0].nanoseconds}
    step.data.update(seconds=seconds, throttled_seconds=grown)
    if all(growth is None for growth in grown.values()):
        step.skip("This GPU has none of these counters.")
        return

    for name, growth in grown.items():
        if growth is None:
            step.note(f"{name}: not available.")
            continue
        step.note(f"{name}: {growth:.3f} s in {seconds:.1f} s of full load.")
        for earlier, later in zip(polls, polls[POLLS_APART:]):
            change = _growth(name, earlier, later) or 0
            if change < 0:
                step.fail(f"The counter {name} went backwards.")
            if change > later.after - earlier.before + LATE_SECONDS:
                step.fail(f"The counter {name} grew by more than 1e9 a second.")
    for field, status in SAME_COUNTERS:
        one, other = grown[field], grown[status]
        if one is not None and other is not None and abs(one - other) > LATE_SECONDS:
            step.fail(f"The counters {field} and {status} should be the same, and differ.")


def _growth(name: str, earlier: ThrottlePoll, later: ThrottlePoll) -> float | None:
    old, new = earlier.nanoseconds[name], later.nanoseconds[name]
    return None if old is None or new is None else (new - old) / 1e9
