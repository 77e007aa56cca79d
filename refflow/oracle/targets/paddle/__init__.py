"""PaddlePaddle as a target."""

from refflow.oracle.targets.adapter import Adapter, Tape
from refflow.oracle.targets.paddle import (
    definitions,
    documented,
    linalg,
    nn,
    others,
    pointwise,
    tensors,
)

adapter = Adapter(
    imports="import paddle",
    install="paddlepaddle",
    module="paddle",
    ops={**pointwise.SPELLINGS, **tensors.SPELLINGS, **linalg.SPELLINGS, **nn.SPELLINGS},
    tensor="paddle.to_tensor({array})",
    numpy="{x}.numpy()",
    permute="{x}.transpose({dims})",
    expand="{x}.expand({shape})",
    conj="{x}.conj()",
    gradients=Tape(track="{x}.stop_gradient = False"),
    hvp=(
        "grads = paddle.grad(({f})({inputs}), [{inputs}], {grad}, create_graph=True)\n"
        "paddle.grad(grads, [{inputs}], [{tangents}], allow_unused=True)"
    ),
    use_device="paddle.set_device({device})",
    others=others.SPELLINGS,
    notes=others.NOTES,
    definitions=definitions.DEFINITIONS,
    inert=["name"],
    refusals=documented.REFUSALS,
    conventions=documented.CONVENTIONS,
)
