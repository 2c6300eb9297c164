"""The best dependency tree for a table of arc scores."""

import numpy as np
from numpy.typing import NDArray


def best_tree(scores: NDArray[np.floating]) -> list[int]:
    """The maximum spanning tree with exactly one root.

    Args:
        scores: [words, 1 + words]. Entry [d, h] scores word d + 1 having the head h, where 0 is the root.

    Returns:
        Each word's head.
    """
    if _is_tree(heads := scores.argmax(1).tolist()):  # This is the usual case, and much the quickest.
        return heads
    size = len(scores) + 1
    table = np.full((size, size), -np.inf)
    table[1:] = np.nan_to_num(scores.astype(np.float64), nan=-1e6, posinf=1e6, neginf=-1e6)
    # Dearer than any gain from a second root, so the best tree pays it only once.
    table[1:, 0] -= size * (np.ptp(table[1:]) + 1)
    np.fill_diagonal(table, -np.inf)
    return _chu_liu_edmonds(table)[1:]


def _is_tree(heads: list[int]) -> bool:
    ancestors = [0, *heads]
    for _ in range(len(heads).bit_length()):
        ancestors = [ancestors[own] for own in ancestors]
    return heads.count(0) == 1 and not any(ancestors)


def _chu_liu_edmonds(table: NDArray[np.float64]) -> list[int]:
    """Follows best heads, and merges each cycle into its first node's row and column: quadratic time in all."""
    size = len(table)
    # The arc of the original graph that each entry stands for, as dependent * size + head.
    arcs = np.arange(size * size).reshape(size, size)
    nodes = np.arange(size)
    # Groups form a forest: words are its leaves, and a merged cycle is the parent of its members.
    group_at = list(range(size))
    parents: dict[int, int] = {}
    chosen: dict[int, int] = {}
    groups = size
    settled = {0}
    for start in range(1, size):
        path = [] if start in settled else [start]
        while path:
            node = path[-1]
            head = int(table[node].argmax())
            chosen[group_at[node]] = int(arcs[node, head])
            if head in settled:
                settled.update(path)
                break
            if head not in path:
                path.append(head)
                continue
            cycle = np.array(path[path.index(head) :])
            del path[path.index(head) + 1 :]
            entering = table[cycle] - table[cycle].max(1, keepdims=True)
            best_in, best_out = entering.argmax(0), cycle[table[:, cycle].argmax(1)]
            table[head], arcs[head] = entering[best_in, nodes], arcs[cycle[best_in], nodes]
            table[:, head], arcs[:, head] = table[nodes, best_out], arcs[nodes, best_out]
            table[:, cycle[1:]] = table[head, head] = -np.inf
            parents.update((group_at[member], groups) for member in cycle)
            settled.update(cycle[1:].tolist())
            group_at[head], groups = groups, groups + 1
    heads = [0] * size
    broken: set[int] = set()
    for group in sorted(chosen, reverse=True):  # an arc into a cycle displaces those on the way to its dependent
        if group not in broken:
            member, head = divmod(chosen[group], size)
            heads[member] = head
            while member != group:
                broken.add(member)
                member = parents[member]
    return heads
