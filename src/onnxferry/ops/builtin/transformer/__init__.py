"""ONNX Runtime's transformer ops."""
