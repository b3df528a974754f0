"""Step sizes under a target for the time between tokens, on a machine with a made-up clock."""

import random
from functools import partial

import pytest

from headrace.scheduling.costs import StepCosts
from headrace.scheduling.itl_budget import ItlBudget
from tests.support.scheduling import Rig


def timed_steps(target, slowness=1.0):
    """Seconds and prompt tokens of each step in which a stream runs beside arriving prompts."""
    rig, rng = Rig(blocks=999, budget=512, key_cost=1e-7), random.Random(0)
    costs = StepCosts(rig.scheduler.kv.layout)
    rig.scheduler._budget = partial(ItlBudget, costs, target)
    steps, launch = [], rig.runner.launch

    def timed(plan, guides):
        sizes = list(zip(plan.starts, plan.lengths, strict=True))
        seconds = 0.01 + sum(n * (1e-3 + 1e-6 * (start + n / 2)) for start, n in sizes)
        seconds *= slowness * rng.uniform(0.95, 1.05)
        costs.record(plan, rig.scheduler.by_row, seconds)
        steps.append((seconds, sum(n for _, n in sizes) - 1))
        return launch(plan, guides)

    rig.runner.launch = timed
    rig.add([1] * 5, 990)
    rig.step()
    prompts = [rig.add([number] * 300 * (number - 1), 1) for number in (2, 3, 4) if target > 0.01]
    prompts = prompts or [rig.add([2] * 30, 1)]
    while any(prompt.unfinished for prompt in prompts):
        rig.step()
    return steps[1:]


@pytest.mark.parametrize("slowness", [0.5, 1, 2])
def test_steps_keep_to_the_target_and_use_most_of_it(slowness):
    seconds = sorted(seconds for seconds, _ in timed_steps(0.1, slowness))
    assert seconds[-1] < 0.1 and seconds[len(seconds) // 3] > 0.075


def test_a_prompt_still_advances_when_the_target_cannot_be_met():
    assert [tokens for _, tokens in timed_steps(0.001)] == [1] * 30
