"""Step 19: whether sgpu's rule finds the two dies of each MI250, which share one power sensor.

The rule goes by the order on the bus. It has two witnesses: dies that have the same serial number,
and the die to which each has its fastest xGMI link.
"""

from __future__ import annotations

from ...report import Step
from ..watch import Watch, first_die


def judge(step: Step, watches: list[Watch], sees_every_card: bool) -> None:
    dies = [watch for watch in watches if watch.is_mi250]
    if not dies:
        step.skip("No card is an MI250 or MI250X.")
    for die in dies:
        first = first_die(dies, die)
        if die.why_unseen:
            step.cannot_judge(die.why_unseen)
        elif not first and not sees_every_card:
            step.cannot_judge(f"The other die of {die.name} may be hidden from this job.")
        elif not first:
            step.fail(f"The other die of {die.name} cannot be found, so it has no energy in sgpu.")
        elif first is die:
            _judge_pair(step, dies, first, dies[dies.index(first) + 1])


def _judge_pair(step: Step, dies: list[Watch], first: Watch, second: Watch) -> None:
    line = f"{first.name} reports the power of itself and {second.name}, by sgpu's rule."
    witnesses = {
        "the serial numbers": _by_serial_number(dies, first),
        "the xGMI links": _by_fastest_link(dies, first),
    }
    step.data[first.name] = {name: die and die.name for name, die in witnesses.items()}
    agreeing = [name for name, die in witnesses.items() if die is second]
    if agreeing:
        step.confirm(f"{line} That agrees with {' and '.join(agreeing)}.")
    else:
        step.cannot_judge(f"{line} Neither the serial numbers nor the xGMI links confirm that.")
    for name, die in witnesses.items():
        if die and die is not second:
            step.fail(f"By {name}, {first.name} belongs with {die.name} and not {second.name}.")


def _by_serial_number(dies: list[Watch], die: Watch) -> Watch | None:
    serial = die.card.serial_number
    same = [other for other in dies if other is not die and other.card.serial_number == serial]
    return same[0] if serial and len(same) == 1 else None


def _by_fastest_link(dies: list[Watch], die: Watch) -> Watch | None:
    links = die.card.nodes[0].links
    fastest = [node for node, bandwidth in links.items() if bandwidth == max(links.values())]
    if len(fastest) != 1:
        return None
    return next((other for other in dies if other.card.nodes[0].number == fastest[0]), None)
