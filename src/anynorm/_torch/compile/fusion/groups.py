"""Moving the views around a grouped norm outwards, so that its neighbours can be fused.

Mamba2 multiplies by its gate, views each row as groups, normalizes those, views them as a row again
and multiplies by its weight. Elementwise operators do not care about such views, so they can run
on the groups too.
"""

from typing import Any

from torch.fx import Graph, Node

from ...activations import WITHOUT_SETTINGS
from . import patterns
from .effects import is_in_place
from .graph import cast_source, is_float, operand_pairs, operation, same_shape, value

Groups = tuple[int, int]  # Their number and their size.


def move_views(graph: Graph) -> None:
    for node in list(graph.nodes):
        norm = patterns.find(node) if node.users else None  # An erased node has none.
        if norm is not None and norm.function in ("standardize", "layer_norm", "rms_norm"):
            _move_split_up(graph, norm.arguments["input"])
            _move_merge_down(graph, norm.result)


def _move_split_up(graph: Graph, split: Any) -> None:
    if not _is_view(split):
        return
    rows: Any = split.args[0]
    if (groups := _groups(split, rows)) and len(rows.users) == 1 and _is_elementwise(rows):
        split.replace_all_uses_with(_on_groups(graph, rows, groups, split))
        _erase(graph, split)


def _move_merge_down(graph: Graph, grouped: Node) -> None:
    while (user := _only_user(grouped)) and _is_elementwise(user):
        grouped = user
    while (merge := _only_user(grouped)) and _is_view(merge) and merge.args[0] is grouped:
        user, groups = _only_user(merge), _groups(grouped, merge)
        if not (user and groups and _is_elementwise(user) and same_shape(user, merge)):
            return
        grouped = _repeated(graph, user, groups, {merge: grouped})
        with graph.inserting_before(user):
            merged = graph.call_method("flatten", (grouped, -2))
        merged.meta = dict(user.meta)
        user.replace_all_uses_with(merged)
        _erase(graph, user)


def _on_groups(graph: Graph, node: Node, groups: Groups, user: Node) -> Node:
    """A node with the value of `node` viewed as groups, for the place of `user`."""
    if len(node.users) == 1 and _is_elementwise(node):
        return _repeated(graph, node, groups, {})
    with graph.inserting_before(user):
        view = graph.call_method("unflatten", (node, -1, groups))
    view.meta["example_value"] = value(node).unflatten(-1, groups)
    return view


def _repeated(graph: Graph, node: Node, groups: Groups, known: dict[Node, Node]) -> Node:
    """The elementwise `node` once more, on groups. `known` has the operands that exist as such."""
    grouped = {
        each: known.get(each) or _on_groups(graph, each, groups, node) for each in _operands(node)
    }
    with graph.inserting_before(node):
        copy = graph.node_copy(node, lambda each: grouped.get(each, each))
    copy.meta["example_value"] = value(node).unflatten(-1, groups)
    return copy


def _erase(graph: Graph, node: Node) -> None:
    """Erase `node`, and the views and elementwise operators that only it has used."""
    sources = node.all_input_nodes
    graph.erase_node(node)
    for source in sources:
        if not source.users and (_is_view(source) or _is_elementwise(source)):
            _erase(graph, source)


def _operands(node: Node) -> list[Any]:
    return list(node.args) if operand_pairs(node, "mul") else [node.args[0]]


def _is_elementwise(node: Node) -> bool:
    """Whether it is a cast, an activation or a product, of operands that all have whole rows."""
    is_known = (
        cast_source(node) or operation(node) in WITHOUT_SETTINGS or operand_pairs(node, "mul")
    )
    if not (is_known and node.args and is_float(node)) or is_in_place(node):
        return False
    widths: list[Any] = [value(n).shape[-1:] if is_float(n) else () for n in _operands(node)]
    are_rows = all(len(w) == 1 and isinstance(w[0], int) for w in widths) and len(set(widths)) == 1
    return are_rows and value(node).is_contiguous()


def _is_view(node: Any) -> bool:
    is_known = operation(node) in ("view", "reshape", "unflatten", "flatten")
    return is_known and bool(node.args) and is_float(node) and is_float(node.args[0])


def _groups(grouped: Node, rows: Node) -> Groups | None:
    """The groups, if the two are the same values, with the last axis split and whole."""
    first, second = value(grouped), value(rows)
    sizes = first.shape[-2:]
    if first.ndim != second.ndim + 1 or first.ndim < 2 or first.dtype != second.dtype:
        return None
    if not all(isinstance(size, int) for size in (*sizes, second.shape[-1])):
        return None
    is_split = same_shape(first.flatten(-2), second)
    return (sizes[0], sizes[1]) if is_split and first.is_contiguous() else None


def _only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None
