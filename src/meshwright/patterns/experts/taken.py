"""Every expert on every token, of which each token then takes its own results by index."""

from meshwright.ir.graph import Op
from meshwright.ir.ops.table import dims_of
from meshwright.patterns.experts.assembly import Laid, Mixture
from meshwright.patterns.experts.core import Walk, one_token
from meshwright.patterns.experts.dense import features_of, require_private, stacks_along
from meshwright.patterns.experts.surroundings import Surroundings, Written
from meshwright.patterns.factors import Factor, flat, fresh


def taken(around: Surroundings, op: Op) -> list[Op] | None:
    """The operations that replace a gather, if it is `take_along_axis` or `y[arange(n), ids]`."""
    (each, indices), (out,), rule = op.inputs, op.outputs, dims_of(op)
    if rule is None or each not in around.batch or indices not in around.routers:
        return None
    numbers, layout = op.params["dimension_numbers"], fresh(out.shape)
    by_label = dict(zip(rule.outputs[0], layout, strict=True))
    tokens = tuple(by_label[label] for label in rule.inputs[1][:-1])
    own = [None if label is None else by_label[label] for label in rule.inputs[0]]
    columns = dict(zip(numbers.start_index_map, around.columns(indices), strict=False))
    for dim, column in columns.items():
        along = around.counted_dim(column)
        if along is not None and column.shape[along] == each.shape[dim]:
            own[dim] = tokens[along]
    unnamed = [dim for dim, found in enumerate(own) if found is None and each.shape[dim] > 1]
    if len(unnamed) != 1 or unnamed[0] not in columns or op.params["slice_sizes"][unnamed[0]] > 1:
        return None
    expert, at = Factor(each.shape[unnamed[0]], whole=True), [*columns].index(unnamed[0])
    own[unnamed[0]] = (expert,)
    is_stack = stacks_along(around, expert)
    walk = Walk(around, (expert,), is_stack, named=flat(layout))
    root = walk.node(each, tuple(dim or () for dim in own))
    lead = tuple(dim for dim in tokens if dim)
    if not root.core or not lead or not features_of(root, is_stack).isdisjoint(flat(lead)):
        return None
    require_private(around, root, op)
    operands = [Laid(node.value, node.layout) for node in root.operands]
    mixture = Mixture(lead, (expert,), operands, one_token(root, {*flat(lead), expert}), 1)
    written, ids = Written(op), columns[unnamed[0]]
    active = mixture.chosen(written, Laid(ids, tokens), at % ids.shape[-1])
    return mixture.ops(written, active, Laid(out, layout))
