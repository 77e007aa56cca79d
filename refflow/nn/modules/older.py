"""Attributes that modules gained in later releases of PyTorch, and that older pickles lack."""

from __future__ import annotations

from typing import Any

from refflow.nn import functional

# The keys are class names. Each value preserves the behaviour from before the attribute existed.
_ADDED: dict[str, dict[str, Any]] = {
    "Module": {"training": True},
    "_ConvNd": {"padding_mode": "zeros"},
    "_AvgPoolNd": {
        "padding": 0,
        "ceil_mode": False,
        "count_include_pad": True,
        "divisor_override": None,
    },
    "_NormBase": {"track_running_stats": True},
    "_AlongDim": {"dim": None},
    "_MaybeInPlace": {"inplace": False},
    "GELU": {"approximate": "none"},
    "Upsample": {"align_corners": None},
    "Embedding": {"sparse": False},
    "EmbeddingBag": {"sparse": False, "include_last_offset": False, "padding_idx": None},
    "RNNBase": {"proj_size": 0},
    "MultiheadAttention": {"_qkv_same_embed_dim": True, "batch_first": False},
    "_Layer": {"activation": functional.relu, "norm_first": False},
    "TransformerEncoder": {
        "enable_nested_tensor": False,
        "use_nested_tensor": False,
        "mask_check": True,
    },
    "Transformer": {"batch_first": False},
    "CrossEntropyLoss": {"label_smoothing": 0.0},
    "KLDivLoss": {"log_target": False},
    "SmoothL1Loss": {"beta": 1.0},
    "CTCLoss": {"zero_infinity": False},
}


def missing_attributes(kind: type, state: dict[str, Any]) -> dict[str, Any]:
    """Returns default values for the attributes that a pickled module of this class lacks."""
    registered = [state.get(table, ()) for table in ("_parameters", "_buffers", "_modules")]
    return {
        name: value
        for base in kind.__mro__
        if base.__module__.startswith(f"{__package__}.")
        for name, value in _ADDED.get(base.__name__, {}).items()
        if name not in state and not any(name in table for table in registered)
    }
