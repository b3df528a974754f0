"""Which slice of each matrix a rank holds. It follows from the cuts that the blocks declare."""

from typing import NamedTuple

from headrace.errors import InvalidOptionError
from headrace.weights.spec import Matrix, WeightMap, matrix_of


class Slice(NamedTuple):
    outputs: list[range]
    inputs: range
    has_bias: bool


class Shard(NamedTuple):
    rank: int = 0
    ranks: int = 1

    def slice_of(self, matrix: Matrix) -> Slice:
        outputs, start = [], 0
        for cut in matrix.output_cuts:
            share = cut.share(*self)
            outputs.append(range(start + share.start, start + share.stop))
            start += cut.size
        inputs = matrix.input_cut.share(*self) if matrix.input_cut else range(matrix.inputs)
        # Where the ranks' products are summed, only one may add the bias.
        has_bias = matrix.bias and not (matrix.input_cut and self.rank)
        is_whole = self.ranks == 1 or not outputs
        return Slice([range(matrix.outputs)] if is_whole else outputs, inputs, has_bias)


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
