"""Valid calls in rare forms give PyTorch's values, dtypes and strides."""

import itertools

import pytest
import torch

import refflow


class Squares:
    def __len__(self):
        return 3

    def __getitem__(self, position):
        return range(3)[position] ** 2


def instance_norm(fw, dtype, of_statistics, training):
    layer = fw.nn.InstanceNorm1d(2, momentum=0.5, track_running_stats=True).train(training)
    y = layer.to(getattr(fw, of_statistics))(fw.arange(8.0).view(1, 2, 4).to(getattr(fw, dtype)))
    return y.sign(), layer.running_mean


CALLS = {
    "any sequence": lambda fw: (fw.tensor(Squares()), fw.Tensor([Squares(), range(3)])),
    "size=": lambda fw: (fw.ones(1).new(size=(2, 5)).zero_(), fw.IntTensor(size=[2]).zero_()),
    "data=": lambda fw: (fw.Tensor(data=[2, 3]), fw.ones(1).new(other=fw.ones(2))),
    "complex spacing": lambda fw: fw.gradient(fw.tensor([0j, 2j, 4j]), spacing=[2j]),
    "wider input": lambda fw: instance_norm(fw, "float64", "float32", True),
    "wider statistics": lambda fw: instance_norm(fw, "float16", "float64", True),
    "wider input, in evaluation": lambda fw: instance_norm(fw, "float64", "float32", False),
    "empty batch": lambda fw: [fw.nn.BatchNorm1d(2)(fw.empty(0, 2, dtype=fw.float64))],
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_result_is_pytorchs(call):
    found, expected = (
        [(x.tolist(), x.shape, str(x.dtype).rpartition(".")[2]) for x in call(fw)]
        for fw in (refflow, torch)
    )
    assert found == expected


@pytest.mark.parametrize("shape", [(1, 3, 4, 1), (2, 3, 1, 2), (3, 2, 2, 2), (1, 2, 3, 1, 2)])
@pytest.mark.parametrize(
    "layer",
    [
        lambda F, x: F.batch_norm(x, None, None, training=True),
        lambda F, x: F.max_pool3d(x, 1),
    ],
    ids=["batch_norm", "max_pool3d"],
)
def test_every_order_in_memory_gives_pytorchs_strides(layer, shape):
    def strides(fw, order):
        y = layer(fw.nn.functional, fw.empty_permuted(shape, order).zero_())
        return [stride for stride, size in zip(y.stride(), shape, strict=True) if size > 1]

    for order in itertools.permutations(range(len(shape))):
        try:
            expected = strides(torch, order)
        except RuntimeError as error:  # for a few orders of a volume without a batch
            assert "Unsupported memory format" in str(error)
            continue
        assert strides(refflow, order) == expected, order
