import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import checkpoints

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


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama with no tokenizer and no end-of-sequence token."""
    return checkpoints.tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    return checkpoints.scripted_llama(tmp_path_factory.mktemp("scripted"))
