"""What each model does as Triton loads it: read its options, and log through Triton."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import triton_python_backend_utils as pb_utils

from headrace.errors import HeadraceError
from headrace.options import SourceOptions
from headrace.source import Source
from headrace.text.tokenizer import Tokenizer
from headrace.text.torchless import keep_torch_out
from headrace.triton_models.contract import ENGINE_PARAMETER, LOG_PREFIX

_log = logging.getLogger("headrace")


class _TritonLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logger = pb_utils.Logger
        write = logger.log_error if record.levelno >= logging.ERROR else logger.log_info
        write(LOG_PREFIX + self.format(record))


@contextmanager
def loading(args: dict[str, str]) -> Iterator[dict[str, str]]:
    """Wraps a model's `initialize`, and gives it its `config.pbtxt` parameters."""
    _log.handlers, _log.propagate = [_TritonLog()], False
    _log.setLevel(logging.INFO)
    parameters = json.loads(args["model_config"]).get("parameters", {})
    try:
        yield {name: value["string_value"] for name, value in parameters.items()}
    except HeadraceError as error:
        _log.error("%s", error)
        raise pb_utils.TritonModelException(str(error)) from None


def load_tokenizer(args: dict[str, str], parameters: dict[str, str]) -> Tokenizer:
    """The tokenizer that this model's own parameters name, else its engine's."""
    keep_torch_out()
    own = {name: value for name, value in parameters.items() if value}
    engine = Path(args["model_repository"]).parent / own.pop(ENGINE_PARAMETER, "")
    inherited = {} if "model" in own else _source_parameters(engine / "config.pbtxt")
    return Tokenizer(Source.fetch(SourceOptions.from_parameters(inherited | own)))


def _source_parameters(file: Path) -> dict[str, str]:
    if not file.is_file():
        return {}
    from google.protobuf import text_format
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    config = text_format.Parse(file.read_bytes(), ModelConfig(), allow_unknown_field=True)
    return {
        each.name: config.parameters[each.name].string_value for each in SourceOptions.declared()
    }
