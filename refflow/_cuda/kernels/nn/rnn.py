"""The loops over time of RNN, GRU and LSTM: a matrix product and a cell kernel for each step.

Weights and states are first copied to at least float32, so 16-bit layers use no tensor cores here.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence

from refflow._cuda.kernels.linalg.matmul import product, transposed
from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates.copies import copy_kernel
from refflow._cuda.runtime.launch import Launcher, scratch
from refflow._cuda.runtime.source import BLOCK_THREADS, Source, instantiate, pieces
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.ops.nn import rnn_scans


def source(cell: str, element: str, tensors: int) -> Source:
    definitions = {"ELEMENT": element, "CELL": cell, "TENSORS": tensors, "MAX_LOOPS": 1}
    return instantiate("nn/rnn.cu", cell, definitions)


class _Scan:
    """A list of launches on a call's tensors and on temporaries, which are known by position."""

    def __init__(self, results: Sequence[TensorMeta], *operands: TensorMeta | None) -> None:
        self.metas = [*results, *filter(None, operands)]
        self.given = range(len(self.metas))
        self.dtype, self.device = results[0].dtype, results[0].device
        self.steps, self.batch = results[0].shape[:2]
        self.makers: list[Callable[[], Tensor]] = []
        self.launches: list[tuple[Kernel, Sequence[int]]] = []

    def __call__(self, *given: Tensor) -> None:
        tensors = [*given, *(make() for make in self.makers)]
        for kernel, positions in self.launches:
            kernel(*[tensors[i] for i in positions])

    def temporary(self, *shape: int) -> int:
        self.metas.append(dense(shape, dtypes.accumulator(self.dtype), self.device))
        self.makers.append(scratch(self.metas[-1]))
        return len(self.metas) - 1

    def state(self, width: int) -> int:
        return self.temporary(self.batch, width)

    def copy(self, to: int, origin: int) -> int:
        if self.metas[to].numel:
            kernel = copy_kernel(self.metas[to], self.metas[origin])
            assert kernel is not None  # It declines only complex numbers.
            self.launches.append((kernel, (to, origin)))
        return to

    def widened(self, position: int) -> int:
        """Adds a copy of a tensor in the dtype of the temporaries, and returns its position."""
        return self.copy(self.temporary(*self.metas[position].shape), position)

    def constant(self, position: int) -> int:
        """Does what `widened` does, for a tensor that is only read."""
        return self.widened(position) if self.dtype.itemsize == 2 else position

    def product(self, *positions: int, transposes: bool = False) -> tuple[Kernel, Sequence[int]]:
        """Returns a repeatable launch that multiplies a state by a weight, with an
        optional bias.
        """
        result, state, weight, *bias = (self.metas[i] for i in positions)
        return product(
            result, state, transposed(weight) if transposes else weight, *bias
        ), positions

    def cell(
        self,
        name: str,
        time: int,
        width: int,
        written: Sequence[int],
        read: Sequence[int],
        option: bool = False,
    ) -> None:
        """Adds a launch of a cell of `rnn.cu`, whose tensors come in the order given."""
        positions = (*written, *read)
        metas = [self.metas[i] for i in positions]
        words = [time, time == self.steps - 1, option, self.batch, width]
        words += [stride for meta in metas for stride in (0, *meta.strides)[-3:]]
        kernel = Launcher(
            source(name, self.dtype.name, len(metas)),
            (pieces(self.batch * width, BLOCK_THREADS),),
            (BLOCK_THREADS,),
            metas,
            results=0,
            updated=range(len(written)),
            constants=struct.pack(f"{len(words)}q", *words),
        )
        self.launches.append((kernel, positions))

    @property
    def backwards(self) -> range:
        return range(self.steps)[::-1]


@backend.implements(rnn_scans.rnn_scan)
def rnn(result: TensorMeta, *operands: TensorMeta, relu: bool) -> Kernel:
    scan, width = _Scan([result], *operands), result.shape[2]
    hs, x, first, weight = scan.given
    h, total = scan.widened(first), scan.state(width)
    project = scan.product(total, h, scan.constant(weight), transposes=True)
    for time in range(scan.steps):
        scan.launches.append(project)
        scan.cell("rnn", time, width, [hs, h], [total, x], option=relu)
    return scan


@backend.implements(rnn_scans.rnn_scan_backward)
def rnn_backward(result: TensorMeta, *operands: TensorMeta, relu: bool) -> Kernel:
    scan, width = _Scan([result], *operands), result.shape[2]
    dxs, grad, slopes, weight = scan.given
    dx, dh = scan.state(width), scan.state(width)
    hand_back = scan.product(dh, dx, scan.constant(weight))
    for time in scan.backwards:
        scan.cell("rnn_backward", time, width, [dxs, dx], [dh, grad, slopes], option=relu)
        if time:
            scan.launches.append(hand_back)
    return scan


@backend.implements(rnn_scans.gru_scan)
def gru(states: TensorMeta, all_gates: TensorMeta, *operands: TensorMeta | None) -> Kernel:
    scan, width = _Scan([states, all_gates], *operands), states.shape[2]
    hs, gates, x, first, *parameters = scan.given
    h, total = scan.widened(first), scan.state(3 * width)
    project = scan.product(total, h, *map(scan.constant, parameters), transposes=True)
    for time in range(scan.steps):
        scan.launches.append(project)
        scan.cell("gru", time, width, [hs, gates, h], [total, x])
    return scan


@backend.implements(rnn_scans.gru_scan_backward)
def gru_backward(*metas: TensorMeta) -> Kernel | None:
    scan, width = _Scan(metas[:3], *metas[3:]), metas[2].shape[1]
    dxs, of_products, dh, *saved, weight = scan.given
    of_product, kept, through_weight = scan.state(3 * width), scan.state(width), scan.state(width)
    hand_back = scan.product(through_weight, of_product, scan.constant(weight))
    for time in scan.backwards:
        written = [dxs, of_products, of_product, kept]
        scan.cell("gru_backward", time, width, written, [through_weight, *saved])
        scan.launches.append(hand_back)
    scan.cell("record_sum", 0, width, [dh], [kept, through_weight])
    return scan if scan.steps else None


@backend.implements(rnn_scans.lstm_scan)
def lstm(
    states: TensorMeta, cells: TensorMeta, all_gates: TensorMeta, *operands: TensorMeta | None
) -> Kernel:
    scan, width = _Scan([states, cells, all_gates], *operands), cells.shape[2]
    hs, cs, gates, x, first_h, first_c, weight, *projection = scan.given
    h, c, total = scan.widened(first_h), scan.widened(first_c), scan.state(4 * width)
    project = scan.product(total, h, scan.constant(weight), transposes=True)
    full = scan.state(width) if projection else h
    narrow = [scan.product(h, full, scan.constant(each), transposes=True) for each in projection]
    for time in range(scan.steps):
        scan.launches.append(project)
        scan.cell("lstm", time, width, [hs, cs, gates, full, c], [total, x], option=bool(narrow))
        if narrow:
            scan.launches += narrow
            scan.cell("record", time, states.shape[2], [hs], [h])
    return scan


@backend.implements(rnn_scans.lstm_scan_backward)
def lstm_backward(
    of_x: TensorMeta, of_c: TensorMeta, of_h: TensorMeta, *others: TensorMeta | None
) -> Kernel | None:
    scan, width = _Scan([of_x, of_c], of_h, *others), of_c.shape[1]
    dxs, dc, from_h, from_c, from_gates, cs, gates, first, weight, *projection = scan.given
    dx, kept, dh = scan.state(4 * width), scan.state(width), scan.state(of_h.shape[2])
    hand_back = scan.product(dh, dx, scan.constant(weight))
    full = scan.state(width) if projection else dh
    widen = [scan.product(full, dh, scan.constant(each)) for each in projection]
    for time in scan.backwards:
        if widen:
            scan.cell("add_step", time, of_h.shape[2], [dh], [from_h])
            scan.launches += widen
        read = [full, from_h, from_c, from_gates, cs, gates, first]
        scan.cell("lstm_backward", time, width, [dxs, dx, kept], read, option=bool(widen))
        if time:
            scan.launches.append(hand_back)
    scan.copy(dc, kept)
    return scan if scan.steps else None
