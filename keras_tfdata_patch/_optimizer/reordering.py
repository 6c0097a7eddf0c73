"""Where Grappler, TensorFlow's own optimiser, would change how arithmetic rounds."""

from collections.abc import Sequence

from keras_tfdata_patch._optimizer.ir import Block, Node, Value

_SUMS = ("Add", "AddN", "AddV2", "Sub")
_QUOTIENTS = ("Div", "RealDiv", "Xdivy")
#: For each op, the ops before it that Grappler may merge it with.
_MERGES = {
    **dict.fromkeys(_SUMS, (*_SUMS, "Exp")),
    **dict.fromkeys(_QUOTIENTS, ("Sqrt",)),
    "Mul": ("Mul",),
    "Log": _SUMS,
}
#: It rewrites these by the value of a constant, or by whatever made their input.
_LOOK_BACK = ("ArgMax", "ArgMin", "Max", "MaxPool", "Min", "Pow")
_TRANSPARENT = (
    "Cast Identity Neg PreventGradient Reshape StopGradient Transpose".split()
)
#: A convolution's constant weights take in a scale from behind these.
_REARRANGING = """
    BatchToSpaceND DepthToSpace ExpandDims ReverseV2 Roll SpaceToBatchND SpaceToDepth
    Squeeze
""".split()


def would_merge(value: Value, reader: Node) -> bool:
    """Whether Grappler might change how `reader` rounds, seeing what made `value`."""
    if reader.type not in _MERGES or value.dtype.is_integer:
        return reader.type in _LOOK_BACK and value.dtype.is_floating
    value = _behind_views(value, _TRANSPARENT)
    maker = value.node.type if value.node else None
    return maker in (("Exp",) if reader.type == "Sub" else _MERGES[reader.type])


def _behind_views(value: Value, views: Sequence[str] = ("Identity",)) -> Value:
    while value.node and value.node.type in views:
        value = value.node.inputs[0]
    return value


def is_predictable(block: Block, is_branch: bool = False) -> bool:
    """False if we cannot ask Grappler what it would have done.

    That is so for a chain of which only a part must stay as it is. And Grappler
    orders equal terms by name, where TensorFlow or we make up other names later.
    """
    inside, uses = set(block.nodes), block.readers()
    terms: dict[Node | None, list[Value]] = {}
    for node in block.nodes:
        if not all(is_predictable(branch, True) for branch in node.branches):
            return False
        if any(_merges_across_a_pin(x, node, uses) for x in node.inputs):
            return False
        if node.pinned and _takes_in_what_may_move(node):
            return False
        family = ("Mul",) if node.type == "Mul" else ("Add", "AddN", "AddV2")
        if node.type not in family or not node.outputs[0].dtype.is_floating:
            continue
        terms[node] = []
        for value in map(_behind_views, node.inputs):
            joins = value.node and value.node.type in family and len(uses[value]) == 1
            terms[node] += terms.pop(value.node, [value]) if joins else [value]
            if node.type == "Mul" and value.node and value.node.type == "Pow":
                terms[node].append(value)  # It may become a product.
    # Grappler would no longer know that the unknown sizes of these are equal.
    entrances = {
        value
        for node in block.nodes
        for value in (node.inputs if node.pinned else ())
        if value.size is None and not (value.node and value.node.pinned)
    }
    for last, values in terms.items():
        if last is None or len(values) <= 2:
            continue  # Two terms round alike in either order.
        unknown_sizes = sum(x.size is None for x in values)
        if last.pinned and unknown_sizes > 1 and len(entrances) > 1:
            return False
        for value in values:
            rivals = [x for x in values if x is not value and x.shape == value.shape]
            source = value.node
            comes_in = is_branch and source not in inside
            comes_out = (
                source and source.branches and source in (x.node for x in rivals)
            )
            is_copied = last.pinned and source and not source.pinned
            if rivals and (comes_in or comes_out or is_copied):
                return False
    return True


def _takes_in_what_may_move(node: Node) -> bool:
    """Whether Grappler folds an op that is not pinned into a convolution or product."""
    if "MatMul" in node.type:
        return any(_behind_views(x).made_by("Transpose") for x in node.inputs)
    if node.type not in ("Conv2D", "Conv3D"):
        return False
    images, weights = node.inputs
    scaled = _behind_views(images, (*_TRANSPARENT, *_REARRANGING)).made_by("Mul")
    # Large constants are inputs of the block.
    source = _behind_views(weights)
    is_constant = source.made_by("Const") or (
        source.tensor is not None and source.tensor.op.type == "Const"
    )
    return bool(scaled and is_constant)


def _merges_across_a_pin(
    value: Value, reader: Node, uses: dict[Value, list[Node | None]]
) -> bool:
    if reader.type not in _MERGES or not would_merge(value, reader):
        return False
    value = _behind_views(value, _TRANSPARENT)
    if value.node is None or bool(value.node.pinned) == bool(reader.pinned):
        return False
    is_chain = value.node.type in ("Mul", *_SUMS) and reader.type != "Log"
    return not is_chain or (value.node.type != "Sub" and len(uses[value]) < 2)
