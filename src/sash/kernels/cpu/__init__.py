"""The C++ kernels behind the interface. Arrays cross as DLPack; the thread count is torch's."""

from collections.abc import Callable, Iterable, Sequence

# Before the extension, so that it finds torch's OpenMP runtime loaded and shares its threads.
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from sash.kernels.cpu import _native
from sash.kernels.cpu._native import Batch, Matrix, Pages
from sash.kernels.interface import (
    AttentionWeights,
    Draw,
    FeedForward,
    FeedForwardWeights,
    Gradients,
    HeadWeights,
    Kernels,
    KeyWeights,
    MixtureWeights,
    Norm,
    QuantType,
    SavedForBackward,
    Scoring,
    Span,
)
from sash.kernels.memory import Reservation, empty_like
from sash.kernels.packed import Packed, to_rows
from sash.paging import dtype_name
from sash.window import Window

NATIVE_PATHS = {path.name: path for path in _native.paths()}


class NativeKernels(Kernels[Matrix, Pages, Batch]):
    def __init__(self, path: _native.Path) -> None:
        self.name = path.name
        self._path = path

    def pages(self, storage: Tensor, head_size: int) -> Pages:
        return Pages(to_dlpack(storage), head_size)

    def batch(
        self, spans: Sequence[Span], window: Window, frequencies: Sequence[float] = ()
    ) -> Batch:
        return Batch(spans, window.back, window.first, frequencies)

    def band(self, spans: Sequence[Span], bounds: Tensor, width: int) -> Batch:
        return Batch(spans, to_dlpack(bounds.contiguous()))

    def write(self, pages: Pages, batch: Batch, keys: Tensor, values: Tensor) -> None:
        self._path.write(torch.get_num_threads(), pages, batch, to_dlpack(keys), to_dlpack(values))

    def attend(
        self,
        pages: Pages,
        batch: Batch,
        scoring: Scoring,
        queries: Tensor,
        log_sum_exp: Tensor | None = None,
    ) -> Tensor:
        out = empty_like(queries)
        self._path.attend(
            torch.get_num_threads(),
            pages,
            batch,
            _scoring(scoring),
            to_dlpack(queries),
            to_dlpack(out),
            None if log_sum_exp is None else to_dlpack(log_sum_exp),
        )
        return out

    def attend_backward(
        self, attended: SavedForBackward, bounds: Tensor, scoring: Scoring, grad: Tensor
    ) -> Gradients:
        queries, keys, values, out, log_sum_exp = attended
        packed_keys, packed_values = Packed(self, keys, keys), Packed(self, values, values)
        grads = [empty_like(x) for x in (queries, keys, values)]
        deltas = log_sum_exp.new_empty(log_sum_exp.shape)
        self._path.attend_backward(
            torch.get_num_threads(),
            packed_keys.pages,
            packed_values.pages,
            packed_keys.band(bounds, keys.shape[1]),
            _scoring(scoring),
            [to_dlpack(to_rows(x)) for x in (queries, out, grad)],
            to_dlpack(log_sum_exp.flatten(0, 1).contiguous()),
            [to_dlpack(x.flatten(0, 1)) for x in grads],
            to_dlpack(deltas.flatten(0, 1)),
        )
        return Gradients(grads[0], grads[1], grads[2], deltas)

    def matrix(
        self,
        shape: tuple[int, int],
        dtype: torch.dtype,
        slabs: Iterable[Tensor],
        bias: Tensor | None = None,
        quant_type: QuantType | None = None,
    ) -> Matrix:
        types = _native.DType[dtype_name(dtype)], _native.QuantType[quant_type or "plain"]
        storage = Reservation((_native.matrix_bytes(*shape, *types),), torch.uint8).tensor
        matrix = Matrix(to_dlpack(storage), *shape, *types, _floats(bias))
        first = 0
        for slab in slabs:
            rows = to_dlpack((slab if quant_type == "mxfp4" else slab.to(dtype)).contiguous())
            self._path.pack(torch.get_num_threads(), matrix, first, rows)
            first += len(slab)
        return matrix

    def embed(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        out = tokens.new_empty((len(tokens), matrix.inputs), dtype=torch.float32)
        self._path.embed(matrix, tokens.tolist(), to_dlpack(out))
        return out

    def key_writer(self, weights: KeyWeights[Matrix]) -> Callable[[Tensor, Pages, Batch], None]:
        bound = _native.KeyWeights(
            _norm(weights.before),
            weights.key,
            weights.value,
            _norm(weights.key_norm),
            _norm(weights.value_norm),
        )
        run, threads = self._path.store_keys, torch.get_num_threads
        return lambda x, pages, batch: run(bound, threads(), to_dlpack(x), pages, batch)

    def attention(
        self, weights: AttentionWeights[Matrix]
    ) -> Callable[[Tensor, Pages, Batch], None]:
        bound = _native.AttentionWeights(
            _norm(weights.before),
            weights.query,
            _norm(weights.query_norm),
            _scoring(weights.scoring),
            weights.output,
            _norm(weights.after),
        )
        run, threads = self._path.add_attention, torch.get_num_threads
        return lambda x, pages, batch: run(bound, threads(), to_dlpack(x), pages, batch)

    def feed_forward(self, weights: FeedForwardWeights[Matrix]) -> FeedForward:
        bound, add = _feed_forward(weights), self._path.add_feed_forward

        def run(x: Tensor, into: Tensor, factors: Tensor | None = None) -> None:
            capsule = None if factors is None else to_dlpack(factors.contiguous())
            add(bound, torch.get_num_threads(), to_dlpack(x), to_dlpack(into), capsule)

        return run

    def mixture(self, weights: MixtureWeights[Matrix]) -> Callable[[Tensor, Tensor], None]:
        bound = _native.MixtureWeights(
            _norm(weights.before_router),
            weights.router,
            weights.top,
            _floats(weights.gains),
            _norm(weights.before),
            list(map(_feed_forward, weights.experts)),
            _norm(weights.after),
        )
        run, threads = self._path.add_experts, torch.get_num_threads
        return lambda x, into: run(bound, threads(), to_dlpack(x), to_dlpack(into))

    def linear(self, matrix: Matrix) -> Callable[[Tensor], Tensor]:
        def run(x: Tensor) -> Tensor:
            out = x.new_empty((len(x), matrix.outputs))
            self._path.linear(matrix, torch.get_num_threads(), to_dlpack(x), to_dlpack(out))
            return out

        return run

    def norm_adder(self, norm: Norm) -> Callable[[Tensor, Tensor], None]:
        bound, run, threads = _norm(norm), self._path.add_normalized, torch.get_num_threads
        return lambda x, into: run(bound, threads(), to_dlpack(x), to_dlpack(into))

    def head(self, weights: HeadWeights[Matrix]) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        bound = _native.HeadWeights(_norm(weights.before), weights.output, weights.softcap or 0)
        vocabulary = weights.output.outputs

        def run(x: Tensor) -> tuple[Tensor, Tensor]:
            rows = x.shape[0]
            logits, log_sum_exp = x.new_empty((rows, vocabulary)), x.new_empty(rows)
            self._path.head(
                bound,
                torch.get_num_threads(),
                to_dlpack(x),
                to_dlpack(logits),
                to_dlpack(log_sum_exp),
            )
            return logits, log_sum_exp

        return run

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return self._path.sample(torch.get_num_threads(), to_dlpack(logits), draws)


def _floats(vector: Tensor | None) -> list[float]:
    return [] if vector is None else vector.tolist()


def _norm(norm: Norm | None) -> _native.Norm:
    if norm is None:
        return _native.Norm([], [], 0, False)
    return _native.Norm(_floats(norm.gain), _floats(norm.bias), norm.epsilon, norm.centered)


def _feed_forward(weights: FeedForwardWeights[Matrix]) -> _native.FeedForwardWeights:
    return _native.FeedForwardWeights(
        _norm(weights.before),
        weights.up,
        weights.gate,
        _native.Activation[weights.activation],
        weights.down,
        _norm(weights.after),
    )


def _scoring(scoring: Scoring) -> _native.Scoring:
    return _native.Scoring(scoring.scale, scoring.softcap or 0, _floats(scoring.sinks))
