"""Lists the ops that autocast runs in 16 bits or in float32. Other ops are not cast."""

from __future__ import annotations

from refflow import ops  # noqa: F401 (it declares them)
from refflow.core.dispatch.op import OPS, Op
from refflow.transforms.autocast import POLICIES, Policy


def _named(policy: Policy, **by_namespace: str) -> dict[Op, Policy]:
    prefixes = {"top": "", "F": "nn.functional."}
    return {
        OPS[prefixes.get(space, f"{space}.") + name]: policy
        for space, names in by_namespace.items()
        for name in names.split()
    }


_SCORED_LOSSES = """
    binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss kl_div
    margin_ranking_loss poisson_nll_loss triplet_margin_loss
"""
_EVERYWHERE = {
    **_named(
        Policy.LOWER,
        top="""
            conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc matmul
            mm bmm addmm addbmm baddbmm prelu lstm
        """,
        F="linear scaled_dot_product_attention",
        linalg="vecdot",
    ),
    **_named(
        Policy.FLOAT32,
        top=f"{_SCORED_LOSSES} cdist prod",
        F=f"""
            {_SCORED_LOSSES} cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss
            soft_margin_loss multi_margin_loss multilabel_margin_loss linear_cross_entropy
        """,
    ),
    **_named(
        Policy.INSIDE,
        top="rnn_tanh rnn_relu",
        F="multi_head_attention_forward triplet_margin_with_distance_loss",
    ),
}

POLICIES["cpu"] = {
    **_EVERYWHERE,
    **_named(Policy.LOWER, top="chain_matmul rnn_tanh_cell rnn_relu_cell", linalg="multi_dot"),
    **_named(
        Policy.FLOAT32,
        top="""
            cholesky cholesky_inverse cholesky_solve ctc_loss geqrf grid_sampler grid_sampler_2d
            grid_sampler_3d inverse lu lu_solve nanquantile orgqr ormqr pinverse polar qr quantile
            stft svd trace triangular_solve view_as_complex view_as_complex_copy svd_lowrank
            pca_lowrank lobpcg
        """,
        F="""
            adaptive_avg_pool3d adaptive_max_pool3d adaptive_max_pool3d_with_indices avg_pool3d
            binary_cross_entropy ctc_loss fractional_max_pool2d fractional_max_pool2d_with_indices
            fractional_max_pool3d fractional_max_pool3d_with_indices grid_sample max_pool3d
            max_unpool1d max_unpool2d max_unpool3d lp_pool3d local_response_norm
        """,
        Tensor="lu",
        masked="prod",
        fft="fft fft2 fftn ifft ifft2 ifftn rfft rfft2 rfftn irfft irfft2 irfftn hfft ihfft",
        linalg="""
            cholesky cholesky_ex cond eig eigh eigvals eigvalsh householder_product inv inv_ex lstsq
            matrix_rank qr solve svd svdvals tensorinv tensorsolve
        """,
    ),
    **_named(Policy.WIDEST, top="cat stack index_copy gru"),
    **_named(
        Policy.INSIDE,
        top="einsum tensordot inner lstm_cell gru_cell",
    ),
}

POLICIES["cuda"] = {
    **_EVERYWHERE,
    **_named(
        Policy.LOWER,
        top="""
            addmv addr chain_matmul convolution einsum mv gru rnn_tanh rnn_relu lstm_cell gru_cell
            rnn_tanh_cell rnn_relu_cell
        """,
        linalg="multi_dot",
    ),
    **_named(
        Policy.FLOAT32,
        top="""
            acos asin cosh cosine_similarity cumprod cumsum dist erfinv exp expm1 frobenius_norm
            group_norm layer_norm log log10 log1p log2 log_softmax logsumexp native_layer_norm norm
            nuclear_norm pdist pow reciprocal renorm rms_norm rsqrt sinh softmax sum tan
        """,
        F="""
            group_norm interpolate layer_norm log_softmax normalize softmax softmin softplus
            upsample upsample_bilinear upsample_nearest
        """,
        linalg="matrix_norm vector_norm",
    ),
    **_named(
        Policy.WIDEST,
        top="""
            addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot
            vdot
        """,
        F="grid_sample",
    ),
    **_named(Policy.REFUSED, F="binary_cross_entropy"),
}
