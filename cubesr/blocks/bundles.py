"""The independent parts of a write's graph, and bundles: several tasks that run as one."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any

import dask.core
from dask.task_spec import DataNode, Task, TaskRef
from scipy.cluster.hierarchy import DisjointSet

from cubesr.blocks.read_ahead import Windows, find_windows, read_ahead
from cubesr.blocks.subgraph import get_layer_name


@dataclass
class Part:
    """Tasks that depend only on each other and on what all parts share, as those of one block do."""

    tasks: dict[Any, Any]
    results: list[Any]
    next_windows: Windows = field(default_factory=dict)  # of the part that will take its place
    host: str | None = None

    def bundle_all(self, name: Any) -> Task:
        """One task that gives all results."""
        return self._bundle(name, self.tasks, self.results)

    def bundle_each(self, *, join: bool) -> dict[Any, Task]:
        """The tasks under their own keys. With ``join``, a task that only one other needs is bundled with it."""
        inputs = {key: task.dependencies & self.tasks.keys() for key, task in self.tasks.items()}
        owners = defaultdict(set, {key: {key} for key in self.results})  # the groups that need each task
        groups: dict[Any, dict[Any, Any]] = defaultdict(dict)
        for key in reversed(list(TopologicalSorter(inputs).static_order())):
            (owner,) = owners[key] if join and len(owners[key]) == 1 else [key]
            groups[owner][key] = self.tasks[key]
            for needed in inputs[key]:
                owners[needed].add(owner)
        return {
            key: self._bundle(key, group, key) if len(group) > 1 or self.next_windows else group[key]
            for key, group in groups.items()
        }

    def _bundle(self, name: Any, tasks: dict[Any, Any], keys: Any) -> Task:
        needed = list({key for task in tasks.values() for key in task.dependencies} - set(tasks))
        return Task(name, _Bundle(tasks, keys, needed, self.next_windows), *map(TaskRef, needed))


@dataclass
class _Bundle:
    """Computes a key, or a list of them, from the values of the ``needed`` ones."""

    tasks: dict[Any, Any]
    keys: Any
    needed: list[Any]
    next_windows: Windows

    def __call__(self, *values: Any) -> Any:
        given = {key: DataNode(key, value) for key, value in zip(self.needed, values, strict=True)}
        with read_ahead(self.next_windows):
            return dask.core.get(self.tasks | given, [self.keys])[0]


def list_parts(graph: Mapping[Any, Any], keys: Sequence[Any], threads: Counter[str]) -> list[Part]:
    """The parts that give ``keys``, in the order of these. ``threads`` are those of each host."""
    common = _find_common(graph)
    sets = DisjointSet(key for key in graph if key not in common)
    for key in sets:
        for needed in graph[key].dependencies:
            if needed in sets:
                sets.merge(key, needed)
    results = defaultdict(list)
    for key in sorted(keys, key=str):  # neighbours in turn, while the blocks that they share are cached
        if key in sets:
            results[sets[key]].append(key)
    parts = [Part({key: graph[key] for key in sets.subset(root)}, own) for root, own in results.items()]
    _link_downloads(parts, threads)
    return parts


def _link_downloads(parts: Sequence[Part], threads: Counter[str]) -> None:
    """Tell each part that downloads which windows come next on its machine, and its host if there are several.

    Only the workers of one machine share what they fetch, so each machine gets parts that lie together.
    """
    queue, taken = [(part, windows) for part in parts if (windows := find_windows(part.tasks))], 0
    for host, count in threads.items():
        first, taken = len(queue) * taken // threads.total(), taken + count
        own = queue[first : len(queue) * taken // threads.total()]
        for number, (part, _) in enumerate(own):
            part.host = host if len(threads) > 1 else None
            part.next_windows = own[number + count][1] if number + count < len(own) else {}


def _find_common(graph: Mapping[Any, Any]) -> set[Any]:
    """Tasks that occur once, such as the weights and the chosen date, and their dependencies."""
    counts = Counter(map(get_layer_name, graph))
    waiting = [key for key in graph if counts[get_layer_name(key)] == 1]
    common = set(waiting)
    while waiting:
        new = {key for key in graph[waiting.pop()].dependencies if key in graph} - common
        common |= new
        waiting += new
    return common
