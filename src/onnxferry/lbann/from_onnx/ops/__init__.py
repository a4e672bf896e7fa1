"""One converter for each ONNX op, in modules by family."""
