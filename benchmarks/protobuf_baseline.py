"""Parses a benchmark's model file with protobuf's own text parser, given a schema of just the fields in it."""

from pathlib import Path

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory, text_format

# A star marks a repeated field.
MESSAGES = {
    "Experiment": "model:Model",
    "Model": "layer:Layer* weights:Weights*",
    "Layer": "name:string parents:string* children:string* weights:string* input:Input operator_layer:Operators "
    "fully_connected:FullyConnected",
    "Input": "data_field:string",
    "FullyConnected": "num_neurons:int64",
    "Operators": "ops:Operator*",
    "Operator": "parameters:.google.protobuf.Any",
    "Weights": "name:string initializer:Initializer",
    "Initializer": "value_initializer:Values",
    "Values": "values:float*",
    **{f"{name}Operator": "constant:double" for name in ("Scale", "AddConstant")},
    **{f"{name}Operator": "" for name in ("Tanh", "Abs", "Sigmoid", "Square", "Softplus", "Rsqrt", "Cos", "Negative")},
}


def parse(path: str) -> None:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="baseline.proto", package="lbann_data", syntax="proto3")
    file.dependency.append(any_pb2.DESCRIPTOR.name)
    for message_name, fields in MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in enumerate(fields.split(), 1):
            name, kind = declaration.rstrip("*").split(":")
            label = kinds.LABEL_REPEATED if declaration.endswith("*") else kinds.LABEL_OPTIONAL
            typed = {"type": kinds.Type.Value(f"TYPE_{kind.upper()}")} if kind.islower() else {"type_name": kind}
            message.field.add(name=name, number=number, label=label, **typed)
    pool = descriptor_pool.Default()
    pool.Add(file)
    root = message_factory.GetMessageClass(pool.FindMessageTypeByName("lbann_data.Experiment"))
    text_format.Parse(Path(path).read_text(), root())
