"""Step 13: the version, the size and the counters of each card's table."""

from __future__ import annotations

from ...report import Step
from .. import table
from ..watch import Watch


def judge(step: Step, watch: Watch) -> None:
    raw = watch.snapshot.raw_table if watch.snapshot else None
    if raw is None:
        if watch.why_no_counters:
            step.cannot_judge(watch.why_no_counters)
        else:
            step.skip(f"{watch.name} has no table, so sgpu uses its gauges.")
        return
    step.data[watch.name] = {"hex": raw.hex()}
    decoded = table.decode(raw)
    major, minor = decoded.version
    about = f"{watch.name}: version {major}.{minor}, {len(raw)} bytes."
    if not decoded.is_known:
        step.skip(f"{about} sgpu does not read this version, and uses the gauges.")
        if major == 1 and minor > table.TAGGED_REVISION:
            step.fail(f"{watch.name} has table {major}.{minor}, which needs a newer sgpu.")
        return

    counters = [f"{name} ({bits})" for name, bits in decoded.bits.items()]
    if decoded.dies:
        counters.append(f"busy for {decoded.dies} dies")
    if not counters:
        step.fail(f"The table of {watch.name} marks every counter as unknown.")
        return
    step.confirm(f"{about} Counters, with their bits: {', '.join(counters)}.")
    polls = watch.polls
    unread = sum(poll.totals is None for poll in polls)
    if unread:
        step.fail(f"{unread} of {len(polls)} reads of the table of {watch.name} failed.")
