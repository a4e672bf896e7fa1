"""Asks the installed ONNX Runtime which ops it knows, and which it has CPU kernels for."""

import functools
from collections import defaultdict

import onnx_ir as ir


def is_known(node: ir.Node) -> bool:
    """Whether there is a schema for this node's op."""
    return (node.domain, node.op_type) in _input_types()


def runs_custom_node(node: ir.Node) -> bool:
    """Whether there is a CPU kernel for this node's op and, as far as they are known, its inputs' types."""
    kernels = cpu_kernels()[node.domain, node.op_type]
    if not kernels:
        return False
    variables = _input_types().get((node.domain, node.op_type), [])
    given = [
        (variable, f"tensor({value.dtype.name.lower()})")
        for variable, value in zip(variables, node.inputs, strict=False)
        if value is not None and value.dtype is not None
    ]
    return any(all(name in types.get(variable, [name]) for variable, name in given) for _, _, types in kernels)


@functools.cache
def cpu_kernels() -> defaultdict[tuple[str, str], list[tuple[int, int, dict[str, list[str]]]]]:
    """By domain and op: each kernel's first and last version, and the types that its variables stand for."""
    from onnxruntime.capi import _pybind_state

    kernels: defaultdict[tuple[str, str], list[tuple[int, int, dict[str, list[str]]]]] = defaultdict(list)
    for kernel in _pybind_state.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            first, last = kernel.version_range
            kernels[kernel.domain, kernel.op_name].append((first, last, kernel.type_constraints))
    return kernels


@functools.cache
def _input_types() -> dict[tuple[str, str], list[str]]:
    from onnxruntime.capi import _pybind_state

    schemas = _pybind_state.get_all_operator_schema()
    return {(schema.domain, schema.name): [item.typeStr for item in schema.inputs] for schema in schemas}
