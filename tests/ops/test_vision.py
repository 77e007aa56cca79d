"""The detection ops, against torchvision's compiled kernels."""

import math

import pytest
from unmodified import PROGRAMS

import refflow
from refflow import oracle
from refflow.vision import nms, roi_align, roi_pool


def is_within_torchvision(case):
    """It has no JVPs or second derivatives, and it rounds every step to 16 bits."""
    return case.rule not in ("JVP", "second derivative") and "float16" not in case.dtypes


def test_the_reference_agrees_with_torchvision(monkeypatch):
    monkeypatch.chdir(PROGRAMS)
    report = oracle.check("torch_with_vision", ["vision.*"], keep=is_within_torchvision)
    assert not report.findings, "\n".join(map(str, report.findings))
    assert len(report.judged) == 4 and min(report.judged.values()) > 20


@pytest.fixture(params=["reference", "fast"])
def backend(request):
    with refflow.set_backend(request.param):
        yield


def pooled(function, *box, **options):
    return function(refflow.ones(2, 1, 4, 4), refflow.tensor([box]).float(), 2, **options)


@pytest.mark.parametrize("image", [-1, 2])
@pytest.mark.parametrize("function", [roi_align, roi_pool])
def test_a_box_of_a_missing_image_is_refused(backend, function, image):
    with pytest.raises(IndexError, match=str(image)):
        pooled(function, image, 0, 0, 1, 1)


@pytest.mark.parametrize("end", [1e9, math.inf, math.nan])
def test_a_box_with_too_many_samples_is_refused(end):
    with pytest.raises(RuntimeError, match="samples a side"):
        pooled(roi_align, 0, 0, 0, end, 1)


def test_a_box_of_nan_gives_nan(backend):
    assert pooled(roi_align, 0, 0, 0, math.nan, 1, sampling_ratio=2).isnan().all()


def test_a_bin_of_negative_infinity_keeps_it(backend):
    image = refflow.full((1, 1, 2, 2), -math.inf)
    assert roi_pool(image, refflow.tensor([[0.0, 0, 0, 1, 1]]), 1).item() == -math.inf


def test_the_areas_of_large_float16_boxes_do_not_overflow(backend):
    boxes = refflow.tensor([[0, 0, 600, 600], [0, 0, 600, 590]]).half()
    assert nms(boxes, refflow.tensor([1, 2]).half(), 0.5).tolist() == [1]
