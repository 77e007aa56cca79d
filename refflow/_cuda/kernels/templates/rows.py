"""Kernels from the template `cuda_src/nn/rows.cu`."""

from __future__ import annotations

from refflow._cuda.kernels.templates.teams import Teams
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor.metadata import TensorMeta


def present(**arrays: TensorMeta | None) -> dict[str, TensorMeta]:
    return {name: meta for name, meta in arrays.items() if meta}


def along_rows(body: str, teams: Teams, name: str = "", is_centred: bool = True) -> Kernel:
    """Returns the kernel of one of the template's functions."""
    definitions = {
        "BODY": body,
        "WEIGHT": "*e.weight" if "weight" in teams.arrays else 1,
        "BIAS": "*e.bias" if "bias" in teams.arrays else 0,
        "IS_CENTRED": int(is_centred),
    }
    return teams.kernel(
        lambda layout: layout.launch(layout.source("nn/rows.cu", name or body, 1, definitions)),
        may_pack_rows=False,
    )
