"""An op's declaration as a schema of onnx, so that custom and standard nodes are validated alike."""

import onnx_ir as ir
from onnx.defs import OpSchema

from onnxferry.ops.definition import Op, Parameter
from onnxferry.ops.samples import make_attribute


def declared_schema(op: Op, domain: str | None = None, name: str | None = None) -> OpSchema:
    """The op's schema, under its own name or an alias."""
    used = {parameter.type for parameter in (*op.inputs, *op.outputs)}
    return OpSchema(
        name or op.name,
        op.domain if domain is None else domain,
        op.version,
        op.doc,
        inputs=[_parameter(op, parameter) for parameter in op.inputs],
        outputs=[_parameter(op, parameter) for parameter in op.outputs],
        type_constraints=[(key, [f"tensor({n})" for n in names], "") for key, names in op.types.items() if key in used],
        attributes=[
            OpSchema.Attribute(key, getattr(OpSchema.AttrType, item.onnx_type.name), item.doc, required=item.required)
            if item.default is None
            else OpSchema.Attribute(key, ir.serde.serialize_attribute(make_attribute(op, key, item.default)), item.doc)
            for key, item in op.attributes.items()
        ],
    )


def _parameter(op: Op, parameter: Parameter) -> OpSchema.FormalParameter:
    options = OpSchema.FormalParameterOption
    option = options.Variadic if parameter.variadic else options.Optional if parameter.optional else options.Single
    return OpSchema.FormalParameter(
        parameter.name,
        parameter.type if parameter.type in op.types else f"tensor({parameter.type})",
        parameter.doc,
        param_option=option,
        is_homogeneous=not parameter.variadic,
        min_arity=0 if parameter.variadic and parameter.optional else 1,
    )
