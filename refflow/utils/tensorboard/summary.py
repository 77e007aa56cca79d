"""Builds the `Summary` messages of TensorBoard's event files, one function for each kind."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.custom_scalar import layout_pb2, metadata as layout_metadata
from tensorboard.plugins.hparams import api_pb2, metadata as hparams_metadata, plugin_data_pb2
from tensorboard.plugins.pr_curve import metadata as curve_metadata
from tensorboard.plugins.text import metadata as text_metadata
from tensorboard.util.tensor_util import make_tensor_proto

from refflow.utils.tensorboard import media
from refflow.utils.tensorboard.media import to_array

_MOST_THRESHOLDS = 127


def _summary(tag: str, **content: Any) -> Any:
    return Summary(value=[Summary.Value(tag=tag, **content)])


def tensor_proto(tag: str, tensor: Any, plugin: str = "tensor") -> Any:
    metadata = {"plugin_data": {"plugin_name": plugin}}
    return _summary(tag, tensor=make_tensor_proto(to_array(tensor)), metadata=metadata)


def scalar(
    name: str,
    tensor: Any,
    collections: Any = None,
    new_style: bool = False,
    double_precision: bool = False,
) -> Any:
    if (values := to_array(tensor)).size != 1:
        raise ValueError(f"the scalar {name!r} must have one element, not {values.size}")
    if not new_style:
        return _summary(name, simple_value=float(values.item()))
    dtype = np.float64 if double_precision else np.float32
    return tensor_proto(name, values.reshape(()).astype(dtype), "scalars")


def histogram_raw(
    name: str,
    min: float,
    max: float,
    num: int,
    sum: float,
    sum_squares: float,
    bucket_limits: Sequence[float],
    bucket_counts: Sequence[float],
) -> Any:
    if len(bucket_limits) != len(bucket_counts):
        raise ValueError(f"the histogram {name!r} needs as many bucket limits as counts")
    totals = {"min": min, "max": max, "num": num, "sum": sum, "sum_squares": sum_squares}
    buckets = HistogramProto(**totals, bucket_limit=bucket_limits, bucket=bucket_counts)
    return _summary(name, histo=buckets)


def histogram(name: str, values: Any, bins: Any, max_bins: int | None = None) -> Any:
    """Counts the values in bins. Empty bins at the ends are dropped, except one on the left."""
    x = to_array(values).astype(np.float64).ravel()
    counts, edges = np.histogram(x, bins)
    if not counts.any():
        raise ValueError(f"the histogram {name!r} has no values in any bin")
    if max_bins is not None and len(counts) > max_bins:
        starts = np.arange(0, len(counts), len(counts) // max_bins)
        counts, edges = np.add.reduceat(counts, starts), np.append(edges[starts], edges[-1])
    first, last = np.flatnonzero(counts)[[0, -1]]
    limits, kept = edges[first : last + 2].tolist(), [0, *counts[first : last + 1].tolist()]
    return histogram_raw(name, x.min(), x.max(), x.size, x.sum(), float(x @ x), limits, kept)


def _picture(tag: str, picture: Any, encoded: bytes) -> Any:
    size = {"height": picture.height, "width": picture.width, "colorspace": len(picture.getbands())}
    return _summary(tag, image=Summary.Image(**size, encoded_image_string=encoded))


def image_boxes(
    tag: str,
    tensor_image: Any,
    tensor_boxes: Any,
    rescale: float = 1,
    dataformats: str = "CHW",
    labels: Sequence[str] | None = None,
) -> Any:
    picture = media.as_image(tensor_image, dataformats)
    media.draw_boxes(picture, tensor_boxes, labels)
    picture = picture.resize([int(side * rescale) for side in picture.size])
    return _picture(tag, picture, media.encode(picture, "PNG"))


def image(tag: str, tensor: Any, rescale: float = 1, dataformats: str = "NCHW") -> Any:
    return image_boxes(tag, tensor, (), rescale, dataformats)


def video(tag: str, tensor: Any, fps: float = 4) -> Any:
    """Shows videos of shape (N, T, C, H, W) side by side, as one animated GIF."""
    videos = np.moveaxis(to_array(tensor), 2, -1)
    tiled = media.grid(videos, math.ceil(math.sqrt(len(videos))))
    first, *rest = (media.as_image(frame, "HWC") for frame in tiled)
    options = {"save_all": True, "append_images": rest, "duration": 1000 / fps, "loop": 0}
    return _picture(tag, first, media.encode(first, "GIF", **options))


def audio(tag: str, tensor: Any, sample_rate: int = 44100) -> Any:
    if (samples := np.atleast_1d(to_array(tensor).squeeze())).ndim != 1:
        raise ValueError(f"the sound {tag!r} must have one channel, not the shape {samples.shape}")
    sound = Summary.Audio(
        sample_rate=sample_rate,
        num_channels=1,
        length_frames=len(samples),
        encoded_audio_string=media.encode_wave(samples, sample_rate),
        content_type="audio/wav",
    )
    return _summary(tag, audio=sound)


def text(tag: str, text: str) -> Any:
    metadata = text_metadata.create_summary_metadata(None, None)
    return _summary(f"{tag}/text_summary", tensor=make_tensor_proto([text]), metadata=metadata)


def pr_curve_raw(tag: str, *rows: Any) -> Any:
    """Takes the true and false positives and negatives, the precision and the recall as rows."""
    table = np.stack([to_array(row) for row in rows]).astype(np.float32)
    metadata = curve_metadata.create_summary_metadata(None, None, table.shape[1])
    return _summary(tag, tensor=make_tensor_proto(table), metadata=metadata)


def pr_curve(
    tag: str, labels: Any, predictions: Any, num_thresholds: int = 127, weights: Any = None
) -> Any:
    count = min(num_thresholds, _MOST_THRESHOLDS)
    buckets = np.floor(to_array(predictions) * (count - 1))
    weight, truth = 1.0 if weights is None else to_array(weights), to_array(labels).astype(float)
    tp, fp = (
        np.histogram(buckets, count, (0, count - 1), weights=share * weight)[0][::-1].cumsum()[::-1]
        for share in (truth, 1 - truth)
    )
    precision, recall = tp / np.maximum(tp + fp, 1e-7), tp / np.maximum(tp[0], 1e-7)
    return pr_curve_raw(tag, tp, fp, fp[0] - fp, tp[0] - tp, precision, recall)


def mesh(tag: str, vertices: Any, colors: Any, faces: Any, config_dict: Any) -> Any:
    from tensorboard.plugins.mesh.summary_v2 import mesh_pb

    parts = (None if part is None else to_array(part) for part in (vertices, faces, colors))
    return mesh_pb(tag, *parts, config_dict)


def custom_scalars(layout: Mapping[str, Mapping[str, Sequence[Any]]]) -> Any:
    """Lays out charts. Each is ["Multiline", tags] or ["Margin", [value, lower, upper]]."""

    def chart(title: str, kind: str, tags: Sequence[str]) -> Any:
        if kind != "Margin":
            return layout_pb2.Chart(title=title, multiline={"tag": tags})
        series = dict(zip(("value", "lower", "upper"), tags, strict=True))
        return layout_pb2.Chart(title=title, margin={"series": [series]})

    categories = [
        {"title": title, "chart": [chart(name, *content) for name, content in charts.items()]}
        for title, charts in layout.items()
    ]
    content = make_tensor_proto(layout_pb2.Layout(category=categories).SerializeToString())
    metadata = layout_metadata.create_summary_metadata()
    return _summary(layout_metadata.CONFIG_SUMMARY_TAG, tensor=content, metadata=metadata)


def hparams(
    hparam_dict: dict[str, Any], metric_dict: dict[str, Any], hparam_domain_discrete: Any = None
) -> tuple[Any, Any, Any]:
    """Returns the summaries of an experiment, of the start of its session, and of its end."""
    if not (isinstance(hparam_dict, dict) and isinstance(metric_dict, dict)):
        raise TypeError("hparam_dict and metric_dict must be dictionaries")
    start, infos = plugin_data_pb2.SessionStartInfo(), []
    for name, given in hparam_dict.items():
        if given is None:
            continue
        value = given.item() if hasattr(given, "item") else given
        kind = next((kind for kind in _HPARAM_TYPES if isinstance(value, kind)), None)
        if kind is None:
            raise ValueError(f"the hyperparameter {name!r} must be a number, a bool or a string")
        setattr(start.hparams[name], _HPARAM_TYPES[kind][0], value)
        infos.append(api_pb2.HParamInfo(name=name, type=_HPARAM_TYPES[kind][1]))
        if domain := (hparam_domain_discrete or {}).get(name):
            infos[-1].domain_discrete.extend(domain)
    metrics = [{"name": {"tag": tag}} for tag in metric_dict]
    experiment = api_pb2.Experiment(hparam_infos=infos, metric_infos=metrics)
    end = plugin_data_pb2.SessionEndInfo(status=api_pb2.STATUS_SUCCESS)
    return (
        _hparams_summary(hparams_metadata.EXPERIMENT_TAG, experiment=experiment),
        _hparams_summary(hparams_metadata.SESSION_START_INFO_TAG, session_start_info=start),
        _hparams_summary(hparams_metadata.SESSION_END_INFO_TAG, session_end_info=end),
    )


_HPARAM_TYPES: dict[Any, tuple[str, int]] = {
    bool: ("bool_value", api_pb2.DATA_TYPE_BOOL),
    (int, float): ("number_value", api_pb2.DATA_TYPE_FLOAT64),
    str: ("string_value", api_pb2.DATA_TYPE_STRING),
}


def _hparams_summary(tag: str, **content: Any) -> Any:
    data = plugin_data_pb2.HParamsPluginData(**content)
    return _summary(tag, metadata=hparams_metadata.create_summary_metadata(data))
