import random

import pytest
import torch
import transformers

from headrace.ops.interface import Draw
from headrace.ops.reference.backend import ReferenceBackend


@pytest.mark.parametrize("width", [1, 7, 16, 333, 5001])
def test_sample_matches_the_reference(cpu, width):
    torch.manual_seed(width)
    rng = random.Random(width)
    logits = torch.randn(200, width) * 4 - 2
    logits[:, 1::5] = -torch.inf
    draws = [
        Draw(
            temperature=rng.choice([0, 0.3, 1, 2.5]),
            top_k=rng.choice([0, 1, 2, 40, width, 10**6]),
            top_p=rng.choice([1, 1, 0.9, 0.3, 1e-9]),
            min_p=rng.choice([0, 0, 0.05, 1]),
            uniform=rng.choice([0, rng.random(), rng.random()]) if width < 333 else rng.random(),
        )
        for _ in logits
    ]
    assert cpu.sample(logits, draws).tolist() == ReferenceBackend().sample(logits, draws).tolist()


def test_the_distribution_is_that_of_transformers_warpers(cpu):
    torch.manual_seed(0)
    logits, count = torch.randn(1, 100), 20000
    scores = logits
    for warper in (
        transformers.TemperatureLogitsWarper(1.3),
        transformers.TopKLogitsWarper(30),
        transformers.TopPLogitsWarper(0.9),
        transformers.MinPLogitsWarper(0.1),
    ):
        scores = warper(None, scores)
    draws = [Draw(1.3, 30, 0.9, 0.1, (i + 0.5) / count) for i in range(count)]
    chosen = cpu.sample(logits.expand(count, -1), draws)
    shares = chosen.bincount(minlength=100) / count
    assert 3 < shares.count_nonzero() < 30
    torch.testing.assert_close(shares, scores[0].softmax(-1), atol=2 / count, rtol=0)


def test_a_tie_goes_to_the_lowest_id(cpu):
    logits = torch.zeros(1, 70)
    logits[0, [37, 38, 69]] = 1
    assert cpu.sample(logits, [Draw()]).tolist() == [37]


@pytest.mark.parametrize("draw", [Draw(), Draw(1.0, 5, 0.5, 0.1, 0.5)])
def test_rows_with_no_usable_token_say_so(cpu, draw):
    logits = torch.zeros(5, 37)
    logits[0, 0], logits[1, 36], logits[2, 20], logits[3] = (
        torch.nan,
        torch.nan,
        torch.inf,
        -torch.inf,
    )
    logits[4, 9] = 50
    assert cpu.sample(logits, [draw] * 5).tolist() == [-1, -1, -1, -1, 9]


@pytest.mark.parametrize("width", [1, 17, 49152])
def test_log_softmax_matches_the_reference(cpu, width):
    torch.manual_seed(0)
    logits = torch.randn(4, width) * 10 - 100
    expected = ReferenceBackend().log_softmax(logits, [3, 1])
    torch.testing.assert_close(cpu.log_softmax(logits, [3, 1]), expected, atol=1e-5, rtol=1e-6)
