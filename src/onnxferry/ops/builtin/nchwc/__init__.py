"""The ops of the NCHWc layout, which ONNX Runtime writes when it saves a CNN at its default optimization level."""
