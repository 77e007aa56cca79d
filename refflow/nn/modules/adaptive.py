"""The adaptive softmax, which handles very many classes by spending little on the rare ones."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import Device
from refflow.nn.modules.container import ModuleList, Sequential
from refflow.nn.modules.linear import Linear
from refflow.nn.modules.module import Module
from refflow.ops.shape.joining import cat


class _ASMoutput(NamedTuple):
    output: Tensor
    loss: Tensor


class AdaptiveLogSoftmaxWithLoss(Module):
    """The adaptive softmax of Grave et al., "Efficient softmax approximation for GPUs".

    Classes must be ordered from frequent to rare. The head scores the classes below the first
    cutoff, and each further cluster as a whole. Each cluster scores its own classes through a
    projection that is `div_value` times smaller than the previous one.
    """

    def __init__(
        self,
        in_features: int,
        n_classes: int,
        cutoffs: Sequence[int],
        div_value: float = 4.0,
        head_bias: bool = False,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        self.cutoffs = [*cutoffs, n_classes]
        steps = itertools.pairwise([0, *self.cutoffs])
        if len(self.cutoffs) < 2 or any(low >= high or high != int(high) for low, high in steps):
            raise ValueError(
                f"cutoffs must be increasing integers between 1 and {n_classes - 1}, not {cutoffs}"
            )
        self.in_features, self.n_classes = in_features, n_classes
        self.div_value, self.head_bias = div_value, head_bias
        self.shortlist_size, self.n_clusters = self.cutoffs[0], len(self.cutoffs) - 1
        self.head_size = self.shortlist_size + self.n_clusters
        self.head = Linear(in_features, self.head_size, head_bias, device, dtype)
        self.tail = ModuleList()
        for depth, (low, high) in enumerate(itertools.pairwise(self.cutoffs), 1):
            sizes = itertools.pairwise(
                [in_features, int(in_features // div_value**depth), high - low]
            )
            self.tail.append(Sequential(*(Linear(*pair, False, device, dtype) for pair in sizes)))

    def reset_parameters(self) -> None:
        for layer in (self.head, *itertools.chain(*self.tail)):
            layer.reset_parameters()

    def forward(self, input_: Tensor, target_: Tensor) -> _ASMoutput:
        """Returns the log-probability of each target, and the mean negative log-likelihood."""
        if target_.ndim > 1 or not input_.ndim or input_.shape[:-1] != target_.shape:
            raise RuntimeError(
                "expected ([batch,] features) and ([batch]), "
                f"not {tuple(input_.shape)} and {tuple(target_.shape)}"
            )
        x, target = input_.reshape(-1, input_.shape[-1]), target_.reshape(-1).long()
        if ((target < 0) | (target >= self.n_classes)).any():
            raise RuntimeError(
                f"targets must be between 0 and {self.n_classes - 1}, "
                f"but go from {int(target.min())} to {int(target.max())}"
            )
        output, in_head = x.new_zeros(len(target)), target
        for cluster, (low, high) in enumerate(itertools.pairwise(self.cutoffs)):
            rows = ((low <= target) & (target < high)).nonzero().squeeze(1)
            if len(rows):
                within = _log_prob_of(self.tail[cluster](x[rows]), target[rows] - low)
                output = output.index_copy(0, rows, within)
                in_head = in_head.index_fill(0, rows, self.shortlist_size + cluster)
        output = output + _log_prob_of(self.head(x), in_head)
        return _ASMoutput(output.reshape(target_.shape), -output.mean())

    def log_prob(self, input: Tensor) -> Tensor:
        """Returns the log-probabilities of all classes."""
        head = self.head(input).log_softmax(-1)
        shortlist, *clusters = head.split([self.shortlist_size, *[1] * self.n_clusters], -1)
        pairs = zip(clusters, self.tail, strict=True)
        return cat([shortlist, *(p + layer(input).log_softmax(-1) for p, layer in pairs)], -1)

    def predict(self, input: Tensor) -> Tensor:
        """Returns the most likely class. Clusters are evaluated only for rows where the head picks
        one.
        """
        best: Tensor = self.head(input).argmax(1)
        if (unsure := best >= self.shortlist_size).any():
            best[unsure] = self.log_prob(input[unsure]).argmax(1)
        return best


def _log_prob_of(scores: Tensor, classes: Tensor) -> Tensor:
    return scores.log_softmax(1).gather(1, classes.unsqueeze(1)).squeeze(1)
