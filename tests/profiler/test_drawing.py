from itertools import combinations
from xml.etree import ElementTree

import pytest

import refflow
from refflow.profiler import draw


def elements(drawing, tag):
    return ElementTree.fromstring(drawing._repr_svg_()).findall(f"{{*}}{tag}")


def test_each_node_has_a_box_of_its_own_and_each_edge_an_arrow():
    layer = refflow.nn.Linear(2, 2)
    x = layer(refflow.ones(3, 2))
    drawing = draw((x + layer(x).relu()).sum(), {"<w>": layer.weight})
    texts = [each.text for each in elements(drawing, "text")]
    assert texts[:4] == ["<w>", "float32[2,2]", "leaf", "float32[2]"]
    assert texts.count("LinearBackward0") == 2 and len(elements(drawing, "path")) == 9
    boxes = [
        [float(x.get(key)) for key in ("y", "x", "width")] for x in elements(drawing, "rect")[1:]
    ]
    assert len(boxes) == 7
    assert all(a[0] != b[0] or a[1] + a[2] < b[1] for a, b in combinations(sorted(boxes), 2))


def test_a_long_history_needs_no_recursion():
    x = refflow.ones(1, requires_grad=True)
    for _ in range(3000):
        x = x.neg()
    assert len(elements(draw(x), "path")) == 3000


def test_it_is_saved_by_its_suffix(tmp_path):
    drawing = draw(refflow.ones(1, requires_grad=True).exp())
    drawing.save(tmp_path / "graph.dot"), drawing.save(tmp_path / "graph.svg")
    assert "0 -> 1" in (tmp_path / "graph.dot").read_text()
    assert "ExpBackward0" in (tmp_path / "graph.svg").read_text()
    with pytest.raises(ValueError, match=r"\.png"):
        drawing.save(tmp_path / "graph.png")
    with pytest.raises(RuntimeError, match="does not require grad"):
        draw(refflow.ones(1))
