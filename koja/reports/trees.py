"""Lay out a dependency tree for drawing: the words on a line, and the arcs above them, with the shortest lowest."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from rich.cells import cell_len

from koja.views import Node

_LEVEL, _WORD_HEIGHT = 20, 40


def lay_out(stored: Sequence[Sequence[Any]]) -> dict[str, Any]:
    nodes = [Node(*fields) for fields in stored]
    widths = [max(8 * cell_len(node.form), 7 * len(node.tag), 7 * len(node.label), 40) + 14 for node in nodes]
    centres = [end - width / 2 for end, width in zip(accumulate(widths), widths, strict=True)]
    spans = {place: sorted((place, node.head - 1)) for place, node in enumerate(nodes) if node.head}
    levels: dict[int, int] = {}
    for place, (first, last) in sorted(spans.items(), key=lambda item: item[1][1] - item[1][0]):
        below = (level for other, level in levels.items() if spans[other][0] < last and first < spans[other][1])
        levels[place] = 1 + max(below, default=0)
    base = _LEVEL * (2 + max(levels.values(), default=0)) - 8
    words = []
    for place, (node, x) in enumerate(zip(nodes, centres, strict=True)):
        if node.head:
            lean = 1 if node.head - 1 < place else -1
            start, top = centres[node.head - 1] + 6 * lean, base - _LEVEL * levels[place]
            path = f"M{start} {base}V{top + 6}q0 -6 {6 * lean} -6H{x - 6 * lean}q{6 * lean} 0 {6 * lean} 6V{base}"
            words.append({"node": node, "x": x, "path": path, "label_x": (start + x) / 2, "label_y": top - 3})
        else:
            words.append({"node": node, "x": x, "path": f"M{x} 16V{base}", "label_x": x, "label_y": 12})
    return {"words": words, "base": base, "width": sum(widths), "height": base + _WORD_HEIGHT}
