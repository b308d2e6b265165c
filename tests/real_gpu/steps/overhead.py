"""Step 9: whether the daemon slows a job down, and whether it can be told of XIDs."""

from __future__ import annotations

from ..bench import Bench
from ..load import Load
from ..nvml import Device, NvmlError
from ..plan import GOAL_FROM_SECONDS, STEADY, WITHOUT_DAEMON
from ..report import Step

LIMIT_PERCENT = 2


def register_for_xids(step: Step, bench: Bench) -> None:
    def register(device: Device) -> str | None:
        try:
            device.register_for_xids()
        except NvmlError as error:
            return str(error)
        return None

    error = bench.ask(register)
    if error:
        step.fail(f"sgpu will not see this GPU's XIDs. {error}")
    else:
        step.note("Registering for XID events works.")


def compare(step: Step, bench: Bench) -> None:
    job = bench.longest_job(STEADY)
    alone = next((load for load in bench.loads if load.pattern == WITHOUT_DAEMON), None)
    if not alone or not job.prolog:
        step.fail("The load did not run both with and without the daemon.")
        return
    without, with_daemon = _throughput(alone), _throughput(job.load)
    step.data.update(without_daemon=without, with_daemon=with_daemon)
    step.note(
        f"Back-to-back kernels ran for {without:.2f}% of the time without the daemon, "
        f"and for {with_daemon:.2f}% with it."
    )
    if job.planned_seconds < GOAL_FROM_SECONDS:
        step.note("These loads are too short to judge the difference.")
    elif without - with_daemon > LIMIT_PERCENT:
        step.fail(f"The load lost more than {LIMIT_PERCENT}% of its time with the daemon.")


def _throughput(load: Load) -> float:
    """Kernels have a fixed length, so a launch that waits for the driver shows as a gap."""
    return 100 * load.busy_seconds() / load.span.seconds
