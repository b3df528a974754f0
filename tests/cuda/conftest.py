import numpy as np
import pytest

from headrace.engine.startup import model
from headrace.ops.cuda import backend
from tests.support.reference import Unchecked


@pytest.fixture(autouse=True)
def quiet_padding():
    """Rows of padding hold whatever was in memory, and the interpreter's numpy remarks on it."""
    with np.errstate(all="ignore"):
        yield


@pytest.fixture
def no_self_check(monkeypatch):
    """It takes the interpreter some seconds."""
    monkeypatch.setattr(model, "check_graphs", lambda *_: None)


@pytest.fixture
def on_kernels(monkeypatch, no_self_check):
    """Engines use the kernels with no check, so a wrong one fails the test and is not replaced."""
    monkeypatch.setattr(backend, "KernelSet", lambda _, dtype, __: Unchecked("triton", dtype))


@pytest.fixture
def on_fallbacks(monkeypatch):
    """For long runs, which the interpreter would take too long over. A real graph needs kernels."""
    monkeypatch.setattr(
        backend,
        "KernelSet",
        lambda device, dtype, _: Unchecked(
            "triton" if device.torch_device.type == "cuda" else "fallback", dtype
        ),
    )
