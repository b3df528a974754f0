"""How a block declares a weight: where a checkpoint has it, its shape, and how ranks cut it."""

from dataclasses import dataclass, field

# Quantized weights share a scale among so many inputs at most, and can be cut only between those.
_COLUMN_UNIT = 64


@dataclass(frozen=True)
class Cut:
    """A dimension that the ranks share among them."""

    size: int
    # If it is made of heads, their size. Every rank gets the same number.
    head_dim: int = 0
    # Whether a head may be on several ranks, if there are more ranks than heads.
    repeats: bool = False

    def fits(self, ranks: int) -> bool:
        heads = self.size // self.head_dim if self.head_dim else ranks
        return heads % ranks == 0 or (self.repeats and ranks % heads == 0)

    def share(self, rank: int, ranks: int) -> range:
        unit = self.head_dim or (_COLUMN_UNIT if self.size >= _COLUMN_UNIT * ranks else 1)
        units = -(-self.size // unit)
        start, stop = (units * each // ranks * unit for each in (rank, rank + 1))
        return range(start, min(max(stop, start + self.head_dim), self.size))


@dataclass(frozen=True)
class Matrix:
    # Modules whose weights are stacked into it, with the outputs of each.
    modules: dict[str, int]
    inputs: int
    bias: bool = False
    # The sections of its outputs, if ranks cut those. Or its inputs, and their products add up.
    output_cuts: tuple[Cut, ...] = ()
    input_cut: Cut | None = None
    # Quantization leaves it so many bits. With 16 it is never rounded, nor are its inputs.
    least_bits: int = 4
    # Stored as [inputs, outputs].
    transposed: bool = False
    # Stored in so many groups, each with its share of every section.
    interleaved: int = 0
    # The name of a weight beside it that it is, unless the checkpoint has two that differ.
    tied_to: str | None = None
    # If each head has so many outputs for a key and then for a value, it is packed as two sets of
    # matrices for `linear_by_head`: the keys' transposed, and the values'.
    by_head: tuple[int, int] | None = None

    @property
    def outputs(self) -> int:
        return sum(self.modules.values())


@dataclass(frozen=True)
class ExpertMatrices:
    """One matrix for each expert."""

    # In its modules' names, `{}` stands for the expert's number.
    each: Matrix
    count: int
    # A checkpoint may instead have them all in this tensor, with the experts first.
    stacked: str

    @property
    def stacked_bias(self) -> str:
        module = self.stacked.removesuffix(".weight")
        return f"{module}_bias" if module == self.stacked else f"{module}.bias"


@dataclass(frozen=True)
class Norm:
    # Empty if it has no weight.
    module: str
    width: int
    eps: float
    # LayerNorm with a bias, rather than RMSNorm.
    centered: bool = False
    # The stored weight is added to `offset`, and then multiplied by `scale`.
    offset: float = 0.0
    scale: float = 1.0


@dataclass(frozen=True)
class Vector:
    """A small tensor that is used as it is."""

    tensor: str
    shape: tuple[int, ...]
    # The sections of its first dimension, if ranks cut those.
    cuts: tuple[Cut, ...] = ()


Weight = Matrix | ExpertMatrices | Norm | Vector
# By their names in an export. Those are released, and must never change.
Weights = dict[str, Weight]


def matrix_of(weight: Weight) -> Matrix | None:
    if isinstance(weight, Norm | Vector):
        return None
    return weight.each if isinstance(weight, ExpertMatrices) else weight


@dataclass(frozen=True)
class WeightMap:
    # Those outside the layers, and then each layer's.
    parts: list[Weights]
    # Other names that tensors may be stored under: patterns, each with its replacement.
    renames: dict[str, str] = field(default_factory=dict)
    # Matches the stored tensors that are known to be of no use.
    unused: str = "(?!)"
