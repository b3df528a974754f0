import pytest
import torch
import transformers

from headrace.ops.sampling import Draw
from tests.support.reference import ReferenceBackend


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


@pytest.mark.parametrize("width", [1, 17, 49152])
def test_log_softmax_matches_the_reference(cpu, width):
    torch.manual_seed(0)
    logits = torch.randn(4, width) * 10 - 100
    expected = ReferenceBackend().log_softmax(logits, [3, 1])
    torch.testing.assert_close(cpu.log_softmax(logits, [3, 1]), expected, atol=1e-5, rtol=1e-6)
