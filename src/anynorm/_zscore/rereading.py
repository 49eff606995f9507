"""A copy of a Dask array's graph under other keys, which a scheduler computes again, and later.

`dask.graph_manipulation.bind` is meant for this. But it does not rename what a `Task` object refers
to, so after a slice, a concatenation or a rechunk its copy is not separate, or not whole.
"""

from collections.abc import Mapping
from typing import Any

import dask.array as da
from dask._task_spec import convert_legacy_graph
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Alias, DataNode, GraphNode, Task, TaskRef


def computed_again(
    array: da.Array, graph: HighLevelGraph, layer: str, after: Mapping[Any, TaskRef]
) -> da.Array | None:
    """`array` with new tasks on the same stored data, or None if it cannot be computed twice.

    For each chunk's key, `after` has a task in the `layer` of `graph` that the chunk must wait for.
    Else idle threads would fill the memory with chunks while one slow task holds that one up.
    """
    keys = array.dask.get_all_external_keys()
    by_layer = {
        name: {
            key: node
            for key, node in convert_legacy_graph(nodes, keys).items()
            if not isinstance(node, DataNode)
        }
        for name, nodes in array.dask.layers.items()
    }
    tasks = {key: node for nodes in by_layer.values() for key, node in nodes.items()}
    # A cluster's peer-to-peer rechunking has its own kind of task, and state outside the graph.
    is_plain = all(type(node).__module__ == Task.__module__ for node in tasks.values())
    if not (is_plain and any(key in tasks for key in after)):
        return None

    def renamed(key: Any) -> Any:
        return (renamed(key[0]), *key[1:]) if isinstance(key, tuple) else f"{key}-{layer}"

    new_keys, waits = {key: renamed(key) for key in tasks}, _first_tasks(tasks, after)

    def copy(key: Any) -> GraphNode:
        task = tasks[key].substitute(new_keys, new_keys[key])
        return Task(new_keys[key], _then, waits[key], task) if key in waits else task

    copies = {
        renamed(name): {new_keys[key]: copy(key) for key in nodes}
        for name, nodes in by_layer.items()
    }
    stored_chunks = {renamed(key): Alias(renamed(key), key) for key in after if key not in tasks}
    copies[renamed(array.name)] |= stored_chunks
    layers, dependencies = dict(graph.layers), dict(graph.dependencies)
    layer_of = {key: name for name, nodes in (layers | copies).items() for key in nodes}
    for name, original in array.dask.layers.items():
        if nodes := copies[new := renamed(name)]:
            needed = {key for node in nodes.values() for key in node.dependencies}
            layers[new] = MaterializedLayer(nodes, original.annotations)
            dependencies[new] = {layer_of[key] for key in needed if key in layer_of} - {new}
    again = HighLevelGraph(layers, dependencies)
    return da.Array(again, renamed(array.name), array.chunks, meta=array)


def _first_tasks(
    tasks: Mapping[Any, GraphNode], after: Mapping[Any, TaskRef]
) -> dict[Any, TaskRef]:
    """The tasks that need no other, each with what the first chunk that needs it must wait for."""
    waits, seen = {}, set()
    for chunk, awaited in after.items():
        pending = [chunk]
        while pending:
            key = pending.pop()
            if key in tasks and key not in seen:
                seen.add(key)
                needed = [each for each in tasks[key].dependencies if each in tasks]
                pending += needed
                if not needed:
                    waits[key] = awaited
    return waits


def _then(awaited: Any, result: Any) -> Any:
    return result
