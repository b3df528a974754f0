"""How long a streamed token may wait to share a response with the next ones."""

from typing import NamedTuple

from headrace.options import EngineOptions
from headrace.system import resources

_USUAL, _LONGEST = 0.05, 0.2
# A response takes about a millisecond of a core on its way, for which the kernels wait.
_RESPONSES_A_CORE_SECOND = 40


class StreamDelay(NamedTuple):
    least: float
    most: float
    a_stream: float = 0.0

    @classmethod
    def of(cls, options: EngineOptions, shares_cores: bool) -> "StreamDelay":
        if options.stream_delay_ms is not None:
            return cls(options.stream_delay_ms / 1000, options.stream_delay_ms / 1000)
        if options.target_itl_ms or not shares_cores:
            return cls(_USUAL, _USUAL)
        return cls(_USUAL, _LONGEST, 1 / (_RESPONSES_A_CORE_SECOND * resources.usable_cores()))

    def seconds(self, streams: int) -> float:
        return min(max(streams * self.a_stream, self.least), self.most)
