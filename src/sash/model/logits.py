"""The head's output, from which the engine reads plain numbers."""

from collections.abc import Sequence

from sash.kernels.arrays import Array
from sash.kernels.interface import AnyKernels, Draw
from sash.model.logprobs import TokenLogprob


class Logits:
    """Rows of the head's output."""

    def __init__(
        self, kernels: AnyKernels, hidden: Array, values: Array, log_sum_exp: list[float]
    ) -> None:
        self._kernels, self._hidden, self.values = kernels, hidden, values
        self.log_sum_exp = log_sum_exp

    @staticmethod
    def of(kernels: AnyKernels, hidden: Array, values: Array, log_sum_exp: Array) -> "Logits":
        """From a program's buffers."""
        return Logits(kernels, hidden, values, [total for (total,) in log_sum_exp.tolist()])

    def hidden(self, row: int) -> Array:
        """The head's input, which is good until the next step runs."""
        return self._hidden[row : row + 1]

    def sample(self, draws: Sequence[Draw]) -> list[int]:
        return self._kernels.sample(self.values, draws)

    def logprobs(
        self, rows: Sequence[int], tokens: Sequence[int], tops: Sequence[int]
    ) -> list[TokenLogprob]:
        """Of one token in each of the rows, with that row's number of likeliest ones."""
        values, arrays = self.values, self._kernels.arrays
        chosen = arrays.pick(values, rows, tokens)
        logprobs = []
        for row, token, logit, count in zip(rows, tokens, chosen, tops, strict=True):
            top, total = [], self.log_sum_exp[row]
            if count:
                indices = arrays.top(values[row], count)
                likeliest, logits = indices.tolist(), values[row][indices].tolist()
                top = [(t, other - total) for t, other in zip(likeliest, logits, strict=True)]
            logprobs.append(TokenLogprob(token, logit - total, top))
        return logprobs


class SampledLogits(Logits):
    """Each row has had its token drawn, which came to the host with that token's logit."""

    def __init__(
        self, kernels: AnyKernels, hidden: Array, values: Array, results: Sequence[list[float]]
    ) -> None:
        tokens, self._chosen, log_sum_exp = results
        super().__init__(kernels, hidden, values, log_sum_exp)
        self.tokens = list(map(int, tokens))

    def logprobs(
        self, rows: Sequence[int], tokens: Sequence[int], tops: Sequence[int]
    ) -> list[TokenLogprob]:
        if any(tops) or list(tokens) != [self.tokens[row] for row in rows]:
            return super().logprobs(rows, tokens, tops)
        chosen, totals = self._chosen, self.log_sum_exp
        return [TokenLogprob(self.tokens[row], chosen[row] - totals[row], []) for row in rows]
