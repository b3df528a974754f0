from dataclasses import dataclass, field


@dataclass(frozen=True)
class OwnTriton:
    """What the gateway knows of a Triton that `headrace serve` has started behind it."""

    http_address: str
    metrics_address: str
    # What its HTTP port asks of every request.
    headers: dict[str, str] = field(repr=False)
    # Triton models that a model of another kind would have, each with why this one does not.
    other_kinds: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class SharedStore:
    name: str
    key: str = field(repr=False)
    is_here: bool


@dataclass(frozen=True)
class ServedModel:
    # The Triton model that the gateway calls, and the name that its clients use.
    triton_model: str
    name: str
    aliases: tuple[str, ...] = ()
    task: str = "generate"
    # Under `headrace serve`: all the Triton models that serve it, and its engine's load.
    triton_models: tuple[str, ...] = ()
    load_board: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """Clients of Triton's own OpenAI front end name the Triton model."""
        return self.name, *self.aliases, self.triton_model


@dataclass(frozen=True)
class Settings:
    triton_url: str
    models: tuple[ServedModel, ...]
    api_key: str | None = field(repr=False)
    own_triton: OwnTriton | None = None
    shared_store: SharedStore | None = None
    # Whether it serves whichever of Headrace's models that Triton has loaded.
    follows: bool = False
    origins: tuple[str, ...] = ()
    request_log: str = "text"
    otlp_traces_endpoint: str | None = None
