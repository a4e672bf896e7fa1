"""ONNX to PyTorch source. Only `sessions` and `helpers` import torch."""
