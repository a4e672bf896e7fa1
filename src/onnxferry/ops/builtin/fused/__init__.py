"""Ops that ONNX Runtime's optimizers make out of several standard ones."""
