"""Ops of TensorRT, mmdeploy and mmcv that detectors hold."""
