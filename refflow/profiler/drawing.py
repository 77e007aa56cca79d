"""Draws the graph that autograd has recorded, with the result at the bottom."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path
from statistics import fmean

from refflow.core.autograd.nodes import AccumulateGrad, Node
from refflow.core.autograd.vjp import CallNode
from refflow.core.tensor import Tensor
from refflow.profiler.tracing import describe

LETTER, LINE, PADDING, ROW, GAP = 7.3, 15, 8, 72, 18  # These sizes are in pixels.
LEAF_COLOUR, NODE_COLOUR = "#d7ebf9", "#f1f1f1"


def draw(
    tensor: Tensor, names: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] = ()
) -> Drawing:
    """Draws the autograd graph of a tensor. `names` labels leaves, as `named_parameters()` does.

    A notebook displays the drawing, and its `save` method writes it to a file.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"draw(): expected a tensor, not {type(tensor).__name__}")
    if not (edge := tensor._current_edge()):
        raise RuntimeError("draw(): the tensor does not require grad, so it has no history")
    return Drawing(edge[0], {id(x): name for name, x in dict(names).items()})


class Drawing:
    def __init__(self, root: Node, names: Mapping[int, str]) -> None:
        found, waiting = {root}, [root]
        while waiting:
            new = set(_below(waiting.pop())) - found
            found |= new
            waiting += new
        # A node is newer than its inputs, so in this order every arrow points forward.
        nodes = sorted(found, key=lambda node: (type(node) is not AccumulateGrad, node.order))
        numbers = {node: at for at, node in enumerate(nodes)}
        self.labels = [_label(node, names) for node in nodes]
        self.inputs = [[numbers[each] for each in _below(node)] for node in nodes]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an image if the path ends in `.svg`, or a Graphviz file if it ends in `.dot`."""
        formats = {".svg": self.svg, ".dot": self.dot}
        if (suffix := Path(path).suffix) not in formats:
            raise ValueError(f"save(): the name must end in .svg or .dot, not {suffix!r}")
        Path(path).write_text(formats[suffix](), encoding="utf-8")

    def dot(self) -> str:
        texts = [json.dumps("\n".join(label), ensure_ascii=False) for label in self.labels]
        lines = [f"  {at} [label={text}]" for at, text in enumerate(texts)]
        lines += [f"  {source} -> {at}" for at, own in enumerate(self.inputs) for source in own]
        return "\n".join(["digraph {", "  node [shape=box]", *lines, "}\n"])

    def svg(self) -> str:
        widths = [LETTER * max(map(len, label)) + 2 * PADDING for label in self.labels]
        rows = self._rows()
        centres = self._centres(rows, widths)
        box = 2 * LINE + PADDING
        arrows, boxes, right = [], [], 0.0
        for at, (x, label) in enumerate(zip(centres, self.labels, strict=True)):
            y, right = GAP + rows[at] * ROW, max(right, x + widths[at] / 2)
            for source in self.inputs[at]:
                start, top = centres[source], GAP + rows[source] * ROW + box
                # An arrow that skips rows curves around the boxes in between.
                skipped = range(rows[source] + 1, rows[at])
                passed = [
                    centres[n] + widths[n] / 2 for n in range(source, at) if rows[n] in skipped
                ]
                side = max(passed, default=0) + 3 * GAP
                a, b = (side, side) if passed else (start, x)
                right = max(right, a)
                curve = f"M{start:.0f} {top}C{a:.0f} {top + GAP} {b:.0f} {y - GAP} {x:.0f} {y}"
                arrows.append(
                    f'<path d="{curve}" fill="none" stroke="#777" marker-end="url(#tip)"/>'
                )
            colour = NODE_COLOUR if self.inputs[at] else LEAF_COLOUR
            place = f'x="{x - widths[at] / 2:.0f}" y="{y}" width="{widths[at]:.0f}" height="{box}"'
            boxes.append(f'<rect {place} rx="4" fill="{colour}" stroke="#777"/>')
            for number, text in enumerate(label, 1):
                boxes.append(f'<text x="{x:.0f}" y="{y + number * LINE}">{escape(text)}</text>')
        size = f'width="{right + GAP:.0f}" height="{2 * GAP + max(rows) * ROW + box}"'
        return "\n".join(
            [
                f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" '
                'font-size="12" text-anchor="middle">'
                '<rect width="100%" height="100%" fill="white"/>',
                '<marker id="tip" markerWidth="8" markerHeight="8" refX="8" refY="4" orient="auto">'
                '<path d="M0 0L8 4L0 8z" fill="#777"/></marker>',
                *arrows,
                *boxes,
                "</svg>\n",
            ]
        )

    def _repr_svg_(self) -> str:
        return self.svg()

    def _rows(self) -> list[int]:
        """Assigns each node the row just above the highest node that uses it."""
        heights = [0] * len(self.inputs)
        for at in reversed(range(len(heights))):
            for source in self.inputs[at]:
                heights[source] = max(heights[source], heights[at] + 1)
        top = max(heights)
        return [top - height for height in heights]

    def _centres(self, rows: list[int], widths: list[float]) -> list[float]:
        """Places the nodes from the bottom up, each as close above its users as its neighbours
        allow.
        """
        members, users = defaultdict(list), defaultdict(list)
        for at, own in enumerate(self.inputs):
            members[rows[at]].append(at)
            for source in own:
                users[source].append(at)
        centres = [0.0] * len(rows)
        for row in sorted(members, reverse=True):
            wishes = {at: fmean([centres[x] for x in users[at]] or [0]) for at in members[row]}
            edge = -float("inf")
            for at in sorted(wishes, key=lambda at: (wishes[at], not self.inputs[at])):
                centres[at] = max(wishes[at], edge + widths[at] / 2)
                edge = centres[at] + widths[at] / 2 + GAP
        left = min(x - width / 2 for x, width in zip(centres, widths, strict=True))
        return [x - left + GAP for x in centres]


def _below(node: Node) -> list[Node]:
    return list(dict.fromkeys(edge[0] for edge in node.inputs if edge))


def _label(node: Node, names: Mapping[int, str]) -> list[str]:
    if isinstance(node, AccumulateGrad) and (leaf := node.variable) is not None:
        return [names.get(id(leaf), "leaf"), describe(leaf._desc)]
    results = node.call.results if isinstance(node, CallNode) else ()
    return [node.name(), ", ".join(map(describe, results[:2]))]
