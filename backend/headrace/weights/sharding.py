"""Which slice of each matrix a rank holds. It follows from the cuts that the blocks declare."""

from collections.abc import Sequence
from typing import NamedTuple

from headrace.errors import InvalidOptionError
from headrace.weights.spec import Cut, Matrix, WeightMap, matrix_of


class Slice(NamedTuple):
    outputs: list[range]
    inputs: range
    has_bias: bool


class Shard(NamedTuple):
    rank: int = 0
    ranks: int = 1

    def shares_of(self, cuts: Sequence[Cut], size: int) -> list[range]:
        """Of a dimension that is made of these sections, or else is not cut."""
        shares, start = [], 0
        for cut in cuts:
            share = cut.share(*self)
            shares.append(range(start + share.start, start + share.stop))
            start += cut.size
        return shares if shares and self.ranks > 1 else [range(size)]

    def slice_of(self, matrix: Matrix) -> Slice:
        inputs = matrix.input_cut.share(*self) if matrix.input_cut else range(matrix.inputs)
        # Where the ranks' products are summed, only one may add the bias.
        has_bias = matrix.bias and not (matrix.input_cut and self.rank)
        return Slice(self.shares_of(matrix.output_cuts, matrix.outputs), inputs, has_bias)


def check_ranks(weights: WeightMap, ranks: int) -> None:
    matrices = (matrix_of(weight) for part in weights.parts for weight in part.values())
    cuts = {cut for each in matrices if each for cut in each.output_cuts if cut.head_dim}
    if all(cut.fits(ranks) for cut in cuts):
        return
    counts = sorted({(cut.repeats, cut.size // cut.head_dim) for cut in cuts})
    heads = " and ".join(f"{count}{' KV' * repeats} heads" for repeats, count in counts)
    sizes = [n for n in range(1, counts[0][1] + 1) if all(cut.fits(n) for cut in cuts)]
    raise InvalidOptionError(
        f"tensor_parallel_size is {ranks}, but the model's {heads} cannot be shared evenly among"
        f" so many; use one of {', '.join(map(str, sizes))}"
    )
