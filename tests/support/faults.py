"""`headrace serve` with a real engine that a test can make fail, by leaving a word in a file."""

from contextlib import contextmanager
from pathlib import Path

import psutil

from scripts.server import launched, with_engine
from tests.support.stock_triton import model_process
from tests.support.triton import Triton, wait_for

ENDLESS = {"context_overflow": "roll", "max_tokens": 10**9}
_ENGINE = """
import sys
sys.path.insert(0, {root!r})
from headrace.triton_models.engine import EngineModel
from tests.support.injection import inject

class TritonPythonModel(EngineModel):
    def build_engine(self, options, gpu):
        input_processor, engine = super().build_engine(options, gpu)
        inject(engine, {file!r})
        return input_processor, engine
"""


class Faulty(Triton):
    def __init__(self, server, file):
        super().__init__(server.ports)
        self.server, self._file = server, file

    def cause(self, fault):
        self._file.with_suffix(".new").write_text(fault)
        self._file.with_suffix(".new").rename(self._file)

    def process_of(self, model):
        return model_process(psutil.Process(self.server.process.pid), model)

    def gateway_process(self):
        return self.server.roles()["gateway"]

    def log(self):
        return "".join(self.server.output)

    def wait_for_log(self, text, count=1):
        wait_for(lambda: self.log().count(text) >= count, 120)


@contextmanager
def faulty(model, folder, *flags):
    file = folder / "fault"
    engine = _ENGINE.format(root=str(Path(__file__).parents[2]), file=str(file))
    command = [*with_engine(engine), "serve", model, *flags]
    with launched(command, cwd=folder) as server:
        triton = Faulty(server, file)
        with triton.client, triton.openai:
            yield triton
