"""Tiny checkpoints that other programs have quantized, by the scripts in tests/tools."""

import itertools
import random
from pathlib import Path

import numpy as np
import torch

FIXTURES = Path(__file__).parents[1] / "fixtures"
PROMPT = random.Random(0).choices(range(64), k=40)
# The positions whose logits are kept.
KEPT = range(3, len(PROMPT), 6)


def save_expected(model, file):
    with torch.no_grad():
        np.save(file, model.float()(torch.tensor([PROMPT])).logits[0, KEPT].numpy())


CHECKPOINTS = {folder.name: folder for folder in sorted((FIXTURES / "quantized").glob("*"))}
GGUFS = {file.stem: file.with_suffix(".gguf") for file in sorted(FIXTURES.glob("gguf/*.npy"))}


def expected(model):
    file = model / "expected.npy" if model.is_dir() else model.with_suffix(".npy")
    return torch.from_numpy(np.load(file))


def kept_logits(model, **options):
    from headrace import RaggedEngine  # the scripts run where Headrace's kernels may be lacking

    engine = RaggedEngine(model, kv_cache_tokens=64, **options)
    starts = [0, *(position + 1 for position in KEPT)]
    chunks = (PROMPT[start:end] for start, end in itertools.pairwise(starts))
    return torch.cat([engine.put([0], [chunk]).cpu() for chunk in chunks])


def error_of(logits, wanted):
    """Relative to how much the logits vary."""
    return ((logits - wanted).square().mean().sqrt() / wanted.std()).item()
