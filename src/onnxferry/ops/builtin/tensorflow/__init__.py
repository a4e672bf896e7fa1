"""Ops of ONNX Runtime that tf2onnx and other exporters emit where ONNX had none."""
