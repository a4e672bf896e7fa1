"""Converts between ONNX and TensorFlow. Only `backend` is public."""
