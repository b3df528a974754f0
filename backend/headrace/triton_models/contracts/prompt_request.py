"""One prompt of a Triton request, whichever contract it came by."""

from collections.abc import Sequence
from dataclasses import dataclass

from headrace.engine.input_processor import InputProcessor
from headrace.engine.request import Request
from headrace.errors import about
from headrace.sampling_params import SamplingParams
from headrace.text.calls.choice import ToolChoice
from headrace.text.incremental import CONTEXT_TOKENS
from headrace.text.tokenizer import Tokenizer
from headrace.triton_models.transport.relay import ContractName, Opening


@dataclass(frozen=True)
class PromptRequest:
    prompt: Sequence[int]
    params: SamplingParams
    stream: bool
    # The text to put before the output, or whether to decode the prompt for that.
    echo: str | bool
    # The outputs that are sent only on request.
    extras: list[str]
    # False for `max_tokens` 0: the engine still makes one token, which is dropped.
    keeps_tokens: bool = True
    contract: ContractName = "ensemble"
    tool_choice: ToolChoice | None = None

    @property
    def has_grammar(self) -> bool:
        return bool(self.tool_choice or self.params.structured_outputs)

    def constrain(self, processor: InputProcessor, request: Request, opening: Opening) -> None:
        if self.tool_choice:
            guide = processor.constrain_calls(request, self.tool_choice)
            opening.calls = guide.calls.syntax.encoded, guide.place.end_of_thought
        elif self.params.structured_outputs:
            with about(
                "guided_decoding_guide" if self.contract == "ensemble" else "structured_outputs"
            ):
                processor.constrain(request, self.params.structured_outputs)

    def opening(self, tokenizer: Tokenizer | None, batch_index: int | None) -> Opening:
        echo = self.echo
        if isinstance(echo, bool):
            echo = tokenizer.decode(list(self.prompt)) if echo and tokenizer else ""
        return Opening(
            prompt_tokens=len(self.prompt),
            first_token=self.prompt[0],
            prompt_end=list(self.prompt[-CONTEXT_TOKENS:]),
            echo=echo,
            stream=self.stream,
            stop=list(self.params.stop),
            min_tokens=self.params.min_tokens,
            sequences=self.params.n,
            extras=self.extras,
            contract=self.contract,
            batch_index=batch_index,
        )
