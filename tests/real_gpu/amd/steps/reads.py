"""Step 14: how long the driver takes to answer, and which files it refuses."""

from __future__ import annotations

from statistics import median

from ...report import Step
from ..readings import ABSENT
from ..watch import Watch

# sgpu's daemon waits this long for all the readings of a card.
DAEMON_WAITS_SECONDS = 1.5


def judge(step: Step, watch: Watch) -> None:
    if not watch.snapshot:
        # A card that cannot be read has already failed this step.
        if not watch.is_unreadable:
            step.cannot_judge(f"{watch.why_unseen}")
        return
    reads = watch.snapshot.reads
    step.data[watch.name] = {name: read._asdict() for name, read in reads.items()}
    if watch.recorder.failure:
        step.fail(watch.recorder.failure)
    for error in sorted({read.error for read in reads.values() if read.error} - set(ABSENT)):
        refused = [name for name, read in reads.items() if read.error == error]
        step.fail(f"{watch.name} gives {error} for {', '.join(refused)}.")

    usual = {name: median(read.seconds) for name, read in reads.items() if read.seconds}
    if not usual:
        step.fail(f"No file of {watch.name} can be read.")
        return
    total, slowest = sum(usual.values()), max(usual, key=lambda name: usual[name])
    step.confirm(
        f"{watch.name}: {len(usual)} files take {1000 * total:.2f} ms together. "
        f"The slowest is {slowest}, with {1000 * usual[slowest]:.2f} ms."
    )
    table_seconds = [poll.after - poll.before for poll in watch.polls if poll.totals]
    if table_seconds:
        step.note(
            f"{watch.name}: in {len(table_seconds)} polls, the table took "
            f"{1000 * median(table_seconds):.2f} ms, and at most {1000 * max(table_seconds):.2f}."
        )
    absent = [name for name, read in reads.items() if read.error in ABSENT]
    if absent:
        step.note(f"{watch.name} has no reading in {', '.join(absent)}.")
    if total > DAEMON_WAITS_SECONDS:
        step.fail(
            f"Reading {watch.name} takes {total:.1f} s, and sgpu waits {DAEMON_WAITS_SECONDS} s."
        )
