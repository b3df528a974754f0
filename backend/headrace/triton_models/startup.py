"""What each model does as Triton loads it: read its options, and log through Triton."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import triton_python_backend_utils as pb_utils

from headrace.errors import HeadraceError, InvalidOptionError, first_line
from headrace.options import EngineOptions
from headrace.system import stages
from headrace.system.logs import SafeFormatter
from headrace.triton_models.contracts.tensors import LOG_PREFIX, STAGE_PREFIX, UNFORESEEN

_log = logging.getLogger("headrace")


class _TritonLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logger = pb_utils.Logger
        write = logger.log_error if record.levelno >= logging.ERROR else logger.log_info
        prefix = STAGE_PREFIX if record.name == stages.LOGGER.name else LOG_PREFIX
        write(f"{prefix}{self.name}: {self.format(record)}")


@contextmanager
def loading(args: dict[str, str]) -> Iterator[dict[str, str]]:
    """Wraps a model's `initialize`, and gives it its `config.pbtxt` parameters."""
    handler = _TritonLog()
    handler.name = args["model_name"]
    handler.setFormatter(SafeFormatter())
    _log.handlers, _log.propagate = [handler], False
    _log.setLevel(logging.INFO)
    stages.LOGGER.setLevel(logging.DEBUG)
    parameters = json.loads(args["model_config"]).get("parameters", {})
    # Any error reaches the launcher, which would otherwise know only that a model did not load.
    try:
        yield {name: value["string_value"] for name, value in parameters.items()}
    except HeadraceError as error:
        _log.error("%s", error)
        raise pb_utils.TritonModelException(str(error)) from None
    except Exception as error:
        _log.error("%s: %s%s", type(error).__name__, first_line(error), UNFORESEEN)
        raise


def other_model(args: dict[str, str], parameters: dict[str, str], parameter: str) -> str:
    if not parameters.get(parameter):
        raise InvalidOptionError(
            f"{args['model_name']} has no parameter {parameter};"
            f" set it to the name of the {parameter.removesuffix('_model')}'s Triton model"
        )
    return parameters[parameter]


def placed(options: EngineOptions, args: dict[str, str]) -> tuple[EngineOptions, int | None]:
    """The device that `instance_group` gives. With KIND_MODEL, the engine places itself."""
    kind = args["model_instance_kind"]
    if kind == "CPU" and options.device == "auto":
        options = options.changed(device="cpu")
    return options, int(args["model_instance_device_id"]) if kind == "GPU" else None
