"""ONNX Runtime's quantized ops."""
