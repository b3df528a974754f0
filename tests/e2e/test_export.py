import os
import shutil
import subprocess

import pytest

from scripts.server import HEADRACE, launched
from tests.support.triton import Triton


@pytest.mark.slow
def test_an_export_serves_chat_with_no_source_and_no_hub(scripted, tmp_path):
    source = shutil.copytree(scripted, tmp_path / "source")
    printed = subprocess.check_output([HEADRACE, "export", source, tmp_path / "export"], text=True)
    assert "The export needs" in printed
    shutil.rmtree(source)
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    with launched([HEADRACE, "serve", tmp_path / "export"], env=offline) as server:
        answer = Triton(server.ports).generate(messages='[{"role": "user", "content": "Hello"}]')
    assert (answer["text_output"].strip(), answer["finish_reason"]) == ("Sure", "stop")
