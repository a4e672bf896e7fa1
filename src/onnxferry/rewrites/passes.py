"""The one list of `adapt`'s passes. Each may leave work only for those after it, or for the next round."""

from collections.abc import Callable, Collection

from onnxferry.graph.schemas import opset_of
from onnxferry.rewrites import (
    branches,
    custom_ops,
    declarations,
    equivalents,
    folding,
    node_forms,
    operand_types,
    opsets,
    repairs,
    sequences,
    signs,
    tensorrt,
    traced_sizes,
    types,
    versions,
)
from onnxferry.rewrites.context import Rewrite, RewriteContext

PASSES: tuple[Rewrite, ...] = (
    # These change how a model is written down, and leave its nodes as they are.
    repairs.return_through_identity,
    repairs.sort,
    repairs.rename_shadows,
    repairs.rename_nodes,
    repairs.name_graphs,
    repairs.drop_data_keys,
    versions.set_ir_version,
    versions.drop_unused_imports,
    versions.import_domains,
    repairs.move_lbann_attributes,
    declarations.open_negative_sizes,
    declarations.declare_loop_inputs,
    # These give a meaning to nodes that break the standard.
    node_forms.make_attributes_floats,
    node_forms.rewrite_forms,
    node_forms.state_defaults,
    operand_types.correct_casts,
    operand_types.unify_types,
    # These make the declarations true.
    declarations.declare_outputs,
    declarations.correct_declarations,
    declarations.rename_sizes,
    declarations.correct_sizes,
    declarations.drop_declarations,
    # From here on they rewrite nodes.
    opsets.upgrade_functions,
    traced_sizes.free_sizes,
    custom_ops.lower_custom_ops,
    folding.fold_constants,
    branches.fold_ifs,
    sequences.remove_sequences,
    tensorrt.drop_placeholders,
    tensorrt.rename_branch_outputs,
    tensorrt.rename_quantizers,
    tensorrt.unroll_loops,
    tensorrt.complete_loops,
    opsets.move_opset,
    equivalents.replace_ops,
    node_forms.write_out_pads,
    signs.unify_signs,
    tensorrt.requantize,
    tensorrt.copy_weights,
    tensorrt.widen_casts,
    types.convert_types,
    equivalents.dodge_optimizer,
)
#: They change what follows for other nodes, so the model is checked again before anything else is rewritten.
RETYPING = (
    node_forms.make_attributes_floats,
    node_forms.rewrite_forms,
    operand_types.correct_casts,
    operand_types.unify_types,
)
_OF_NODES = PASSES[PASSES.index(opsets.upgrade_functions) :]


def run_passes(context: RewriteContext, wanted: Collection[Rewrite | None], on_repaired: Callable[[], None]) -> bool:
    """Runs the wanted passes in order, and returns whether any modified the model.

    `on_repaired` is called if the model's form has been repaired and its nodes are about to be rewritten.
    """
    if context.opset is not None and opset_of(context.model) not in (None, context.opset):
        wanted = {*wanted, opsets.move_opset}
    if context.is_specialized:
        wanted = {*wanted, folding.fold_constants, branches.fold_ifs}
    chosen = [rewrite for rewrite in PASSES if rewrite in wanted]
    first_of_nodes, modified = next((rewrite for rewrite in chosen if rewrite in _OF_NODES), None), False
    for rewrite in chosen:
        if modified and rewrite is first_of_nodes:
            on_repaired()
        context.rewrite = rewrite
        if rewrite(context):
            modified = True
            if rewrite in RETYPING:
                break
    return modified
