"""The order in which rewrites run: each may leave work only for those after it, or for the next round."""

from onnxferry.rewrites import (
    branches,
    custom_ops,
    declarations,
    equivalents,
    opsets,
    repairs,
    sequences,
    types,
    versions,
)
from onnxferry.rewrites.context import Rewrite

#: These change how a model is written down, and leave its nodes as they are.
OF_FORM: tuple[Rewrite, ...] = (
    repairs.return_through_identity,
    repairs.sort,
    repairs.rename_shadows,
    repairs.rename_nodes,
    repairs.name_graphs,
    versions.set_ir_version,
    versions.import_domains,
    repairs.move_lbann_attributes,
    declarations.declare_outputs,
    declarations.correct_declarations,
    declarations.drop_declarations,
)
OF_NODES: tuple[Rewrite, ...] = (
    opsets.upgrade_functions,
    custom_ops.lower_custom_ops,
    branches.fold_ifs,
    sequences.remove_sequences,
    opsets.move_opset,
    equivalents.replace_ops,
    types.convert_types,
    equivalents.dodge_optimizer,
)
