"""The string ops of onnxruntime-extensions, which tf2onnx emits."""
