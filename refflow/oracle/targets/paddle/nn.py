"""Paddle's spellings of `nn.functional`: activations, layers and losses."""

from __future__ import annotations

import operator

from refflow.oracle.targets.spelling import Arguments, Choices, Spelling, Table, function

_F = "nn.functional"


def _layer(name: str, by_position: str = "input", same: str = "", /, **renamed: str) -> Spelling:
    """Spells one layer. `same` lists the keywords that have the same name on both sides."""
    return function(f"{_F}.{name}", by_position, **{n: n for n in same.split()}, **renamed)


def _layers(names: str, by_position: str = "input", same: str = "", /, **renamed: str) -> Table:
    """Spells several layers. In `names`, "logsigmoid:log_sigmoid" gives Paddle's other name."""
    pairs = [name.partition(":") for name in names.split()]
    return {f"{_F}.{op}": _layer(path or op, by_position, same, **renamed) for op, _, path in pairs}


def _average_pool(name: str, same: str) -> Spelling:
    """Spells average pooling. Paddle's `exclusive` is the opposite of `count_include_pad`."""
    pool = _layer(name, "input kernel_size", same, count_include_pad="exclusive")
    return pool.converting(count_include_pad=operator.not_).passing(exclusive=False)


def _class_rank(given: Arguments) -> int:
    """Returns the input's number of dims if the target holds classes, and 0 for probabilities."""
    return int(given["input"].values.ndim) if "int" in given["target"].dtype else 0


_CROSS_ENTROPY = _layer("cross_entropy", "input target", "weight ignore_index reduction")
_WINDOW = "stride padding ceil_mode"
_CONVOLUTION = "bias stride padding dilation groups"
_MAX_POOL = "max_pool1d max_pool2d max_pool3d"

SPELLINGS: Table = {
    **_layers("relu relu6 selu mish softsign tanhshrink hardswish logsigmoid:log_sigmoid"),
    f"{_F}.silu": [_layer("silu"), _layer("swish")],
    f"{_F}.hardsigmoid": _layer("hardsigmoid").passing(slope=1 / 6),
    f"{_F}.gelu": _layer("gelu", "input", "approximate").converting(
        approximate=Choices({"none": False, "tanh": True})
    ),
    **_layers("elu celu", "input", "alpha"),
    **_layers("softplus", "input", "beta threshold"),
    **_layers("leaky_relu", "input", "negative_slope"),
    **_layers("hardtanh", min_val="min", max_val="max"),
    **_layers("softshrink", lambd="threshold"),
    **_layers("threshold:thresholded_relu", "input threshold value"),
    **_layers("glu", dim="axis"),
    "hardshrink": _layer("hardshrink", lambd="threshold"),
    "prelu": _layer("prelu", "input weight"),
    "softmax": _layer("softmax", "input dim", "dtype"),
    "log_softmax": _layer("log_softmax", "input dim", "dtype"),
    f"{_F}.linear": function("compat.nn.functional.linear", "input weight", bias="bias"),
    f"{_F}.scaled_dot_product_attention": function(
        "compat.nn.functional.scaled_dot_product_attention",
        "query key value",
        **{name: name for name in ("attn_mask", "is_causal", "scale", "enable_gqa")},
    ).when(lambda given: given["query"].values.ndim == 4),
    "bilinear": _layer("bilinear", "input1 input2 weight"),
    **_layers("embedding", "input weight"),
    **_layers("one_hot", "input", "num_classes"),
    **{f"conv{n}d": _layer(f"conv{n}d", "input weight", _CONVOLUTION) for n in (1, 2, 3)},
    **{
        f"conv_transpose{n}d": _layer(
            f"conv{n}d_transpose", "input weight", f"{_CONVOLUTION} output_padding"
        )
        for n in (1, 2, 3)
    },
    **_layers(_MAX_POOL, "input kernel_size", _WINDOW, return_indices="return_mask"),
    "avg_pool1d": _average_pool("avg_pool1d", _WINDOW),
    f"{_F}.avg_pool2d": _average_pool("avg_pool2d", f"{_WINDOW} divisor_override"),
    f"{_F}.avg_pool3d": _average_pool("avg_pool3d", f"{_WINDOW} divisor_override"),
    "adaptive_avg_pool1d": _layer("adaptive_avg_pool1d", "input output_size"),
    **_layers("adaptive_avg_pool2d adaptive_avg_pool3d", "input output_size"),
    **_layers(
        "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d",
        "input output_size",
        return_indices="return_mask",
    ),
    **_layers("lp_pool1d lp_pool2d", "input norm_type kernel_size", "stride ceil_mode"),
    **_layers(
        "max_unpool1d max_unpool2d max_unpool3d",
        "input indices kernel_size",
        "stride padding output_size",
    ),
    **_layers(
        "unfold", "input kernel_size", stride="strides", padding="paddings", dilation="dilations"
    ),
    **_layers(
        "fold",
        "input output_size kernel_size",
        stride="strides",
        padding="paddings",
        dilation="dilations",
    ),
    "pixel_shuffle": _layer("pixel_shuffle", "input upscale_factor"),
    "pixel_unshuffle": _layer("pixel_unshuffle", "input downscale_factor"),
    "channel_shuffle": _layer("channel_shuffle", "input groups"),
    f"{_F}.pad": function("compat.nn.functional.pad", "input pad", mode="mode", value="value"),
    f"{_F}.interpolate": _layer(
        "interpolate",
        "input",
        "size scale_factor mode align_corners recompute_scale_factor antialias",
    )
    .converting(align_corners=bool)
    .when(lambda given: not isinstance(given["size"], int)),
    f"{_F}.grid_sample": _layer("grid_sample", "input grid", "mode padding_mode align_corners")
    .converting(align_corners=bool)
    .passing(align_corners=False),
    f"{_F}.affine_grid": _layer("affine_grid", "theta size", "align_corners")
    .converting(align_corners=bool)
    .passing(align_corners=False),
    **_layers("layer_norm", "input normalized_shape", "weight bias", eps="epsilon"),
    **_layers("group_norm", "input num_groups", "weight bias", eps="epsilon"),
    **_layers("instance_norm", "input", "weight bias eps"),
    f"{_F}.batch_norm": _layer(
        "batch_norm",
        "input running_mean running_var",
        "weight bias training momentum",
        eps="epsilon",
    )
    .converting(momentum=lambda momentum: 1 - momentum)
    .when(lambda given: None not in (given["running_mean"], given["running_var"])),
    **_layers("local_response_norm", "input size", "alpha beta k"),
    **_layers("normalize", "input", "p", dim="axis", eps="epsilon"),
    "cosine_similarity": _layer("cosine_similarity", "x1 x2", "eps", dim="axis"),
    "pairwise_distance": _layer("pairwise_distance", "x1 x2", "p keepdim", eps="epsilon"),
    **_layers("mse_loss l1_loss soft_margin_loss", "input target", "reduction"),
    **_layers("multilabel_margin_loss:multi_label_margin_loss", "input target", "reduction"),
    **_layers("huber_loss:smooth_l1_loss", "input target", "reduction delta"),
    f"{_F}.smooth_l1_loss": _layer(
        "smooth_l1_loss", "input target", "reduction", beta="delta"
    ).passing(is_huber=False),
    **_layers("nll_loss", "input target", "weight ignore_index reduction"),
    f"{_F}.cross_entropy": [
        _CROSS_ENTROPY.passing(axis=1).when(lambda given: _class_rank(given) > 1),
        _CROSS_ENTROPY.when(lambda given: _class_rank(given) in (1, 2)),
    ],
    **_layers(
        "binary_cross_entropy multilabel_soft_margin_loss:multi_label_soft_margin_loss",
        "input target",
        "weight reduction",
    ),
    **_layers("binary_cross_entropy_with_logits", "input target", "weight reduction pos_weight"),
    **_layers("kl_div", "input target", "reduction log_target"),
    **_layers("poisson_nll_loss", "input target", "log_input full reduction", eps="epsilon"),
    **_layers("gaussian_nll_loss", "input target var", "full reduction", eps="epsilon"),
    **_layers("hinge_embedding_loss", "input target", "margin reduction"),
    **_layers(
        "margin_ranking_loss cosine_embedding_loss", "input1 input2 target", "margin reduction"
    ),
    **_layers(
        "triplet_margin_loss", "anchor positive negative", "margin p swap reduction", eps="epsilon"
    ),
    **_layers("multi_margin_loss", "input target", "p margin weight reduction"),
}
