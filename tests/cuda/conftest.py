import numpy as np
import pytest

from headrace.ops.cuda import backend
from tests.support.cuda import Unchecked


@pytest.fixture(autouse=True)
def quiet_padding():
    """Rows of padding hold whatever was in memory, and the interpreter's numpy remarks on it."""
    with np.errstate(all="ignore"):
        yield


@pytest.fixture
def on_kernels(monkeypatch):
    """Engines use the kernels with no check, so a wrong one fails the test and is not replaced."""
    monkeypatch.setattr(backend, "KernelSet", lambda *_: Unchecked("triton"))


@pytest.fixture
def on_twins(monkeypatch):
    """For long runs, which the interpreter would take too long over. A real graph needs kernels."""
    monkeypatch.setattr(
        backend,
        "KernelSet",
        lambda card, _: Unchecked("triton" if card.device.type == "cuda" else "twin"),
    )
