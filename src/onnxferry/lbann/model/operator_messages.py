"""The entry-wise operators: layers of their own up to 0.102, the content of an `operator_layer` since."""

from onnxferry.lbann.model.schema import Choice, Empty, Message, Packed, wire


class Clamp(Message):
    min: float = wire(1)
    max: float = wire(2)


class WithConstant(Message):
    constant: float = wire(1)


class NotEqual(Message):
    # Whether the GPU code tests for equality instead.
    inverted_on_gpu: bool = False


class Select(Message):
    value: float = wire(1)
    constant_if_true: bool = wire(2)
    constant_if_false: bool = wire(3)
    value_if_true: float = wire(4)
    value_if_false: float = wire(5)
    epsilon: float = wire(6)


_PLAIN = """
    abs acos acosh asin asinh atan atanh ceil cos cosh erf erf_inv exp expm1 floor gelu log log1p logical_not negative
    reciprocal round rsqrt safe_reciprocal sign sin sinh sqrt square tan tanh
    add divide equal greater greater_equal less less_equal logical_and logical_or logical_xor max min mod multiply
    not_equal pow safe_divide squared_difference subtract
    log_sigmoid selu sigmoid softplus softsign
    binary_cross_entropy boolean_accuracy boolean_false_negative boolean_false_positive sigmoid_binary_cross_entropy
"""
# Each operator's form with a constant on the right, and with one on the left.
CONSTANT_FORMS = {
    "add": ("add_constant", "add_constant"),
    "subtract": ("subtract_constant", "constant_subtract"),
    "multiply": ("scale", "scale"),
    "max": ("max_constant", "max_constant"),
    "min": ("min_constant", "min_constant"),
    "equal": ("equal_constant", "equal_constant"),
    "not_equal": ("not_equal_constant", "not_equal_constant"),
    "less": ("less_constant", "greater_constant"),
    "less_equal": ("less_equal_constant", "greater_equal_constant"),
    "greater": ("greater_constant", "less_constant"),
    "greater_equal": ("greater_equal_constant", "less_equal_constant"),
}

OPERATORS: dict[str, type[Message]] = {
    **dict.fromkeys(_PLAIN.split(), Empty),
    **{kind: WithConstant for forms in CONSTANT_FORMS.values() for kind in forms},
    "clamp": Clamp,
    "not_equal": NotEqual,
    "select": Select,
}

KIND_BY_TYPE_NAME = {"".join(map(str.capitalize, kind.split("_"))) + "Operator": kind for kind in OPERATORS}

# Each operator that was once a layer, by the name of its field in a layer.
KIND_BY_OLD_FIELD = {
    "erfinv" if kind == "erf_inv" else kind: kind for kind in [*_PLAIN.split(), "clamp"] if kind != "gelu"
}


class OperatorParameters(Packed):
    TYPES = {name: OPERATORS[kind] for name, kind in KIND_BY_TYPE_NAME.items()}  # noqa: RUF012


class Operator(Message):
    input_datatype: Choice = wire(1)
    output_datatype: Choice = wire(2)
    device_allocation: Choice = wire(3)
    parameters: OperatorParameters | None = wire(4)


class OperatorLayer(Message):
    ops: tuple[Operator, ...] = wire(1)
