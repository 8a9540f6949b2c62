"""Running each independent part of a large write as one task.

Left to itself, a scheduler starts on the next block before the last one is written, and moves stacks of revisits
between workers. As one task, a block is read, upscaled and written in one place, with nothing else in memory.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import dask.core
from dask.task_spec import DataNode, Task, TaskRef
from scipy.cluster.hierarchy import DisjointSet

# Bundles for each core. With fewer, the cores would idle while the last ones finish.
_LEAST_TURNS = 2


def bundled(graph: Mapping[Any, Any], keys: Sequence[Any], cores: int) -> tuple[Mapping[Any, Any], dict[Any, int]]:
    """A graph, and how many of ``keys`` each of its outputs stands for. A key that is one of a kind stays an output."""
    common = _common(graph)
    parts = DisjointSet(key for key in graph if key not in common)
    for key in parts:
        for needed in graph[key].dependencies:
            if needed in parts:
                parts.merge(key, needed)
    together = defaultdict(list)
    for key in keys:
        if key in parts:
            together[parts[key]].append(key)
    if not together or max(map(len, together.values())) * cores * _LEAST_TURNS > len(keys):
        return graph, dict.fromkeys(keys, 1)

    tasks, outputs = {key: graph[key] for key in common}, {key: 1 for key in keys if key in common}
    for members in together.values():
        name = (f"bundle-{members[0][0]}", *members[0][1:])
        inner = {key: graph[key] for key in parts.subset(members[0])}
        needed = list({key for task in inner.values() for key in task.dependencies} - set(inner))
        run = partial(_run_bundle, inner, members, needed)
        tasks[name], outputs[name] = Task(name, run, *map(TaskRef, needed)), len(members)
    return tasks, outputs


def _run_bundle(inner: dict[Any, Any], keys: list[Any], needed: list[Any], *values: Any) -> None:
    given = {key: DataNode(key, value) for key, value in zip(needed, values, strict=True)}
    dask.core.get(inner | given, keys)


def _common(graph: Mapping[Any, Any]) -> set[Any]:
    """What is one of a kind, such as the weights and the chosen date, and all that leads to it."""
    kinds = {key: key[0] if isinstance(key, tuple) else key for key in graph}
    counts = Counter(kinds.values())
    waiting = [key for key, kind in kinds.items() if counts[kind] == 1]
    common = set(waiting)
    while waiting:
        new = {key for key in graph[waiting.pop()].dependencies if key in graph} - common
        common |= new
        waiting += new
    return common
