import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

# transformers copies a model's own code here, and reads the name when it is imported.
_MODULES = tempfile.TemporaryDirectory()
os.environ["HF_MODULES_CACHE"] = _MODULES.name
# And the descriptions of GGUF files go here.
os.environ["HF_ASSETS_CACHE"] = _MODULES.name

from tests.support import checkpoints  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A developer's own options must not reach the engines under test.
for name in [name for name in os.environ if name.startswith("HEADRACE_")]:
    del os.environ[name]
# Tests of the GPU path ask for it, and get the interpreter unless there is a GPU.
os.environ["HEADRACE_DEVICE"] = "cpu"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Beside another worker, the oracle's threads would spin at every op for one that has no core.
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--chat-templates", help="a folder of .jinja files to test beside our own")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share servers stay in one worker, and the others with their file."""
    for item in items:
        shares = any(
            name.endswith("_server") or name == "default_model" for name in item.fixturenames
        )
        group = "servers" if shares else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama with no tokenizer and no end-of-sequence token."""
    return checkpoints.tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    return checkpoints.scripted_llama(tmp_path_factory.mktemp("scripted"))
