"""Types a model node by node, so that a fault is known with its node and spoils nothing after it.

onnx's own inference, in `graph.inference`, takes a model as a whole: it stops at the first fault or says nothing.
"""
