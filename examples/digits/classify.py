"""Classifies 50 handwritten digits with the converted model, and compares with what LBANN computed.

usage: python classify.py MODEL.onnx
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime


def main(model: str) -> int:
    here = Path(__file__).parent
    data, from_lbann = np.load(here / "inputs.npz"), np.load(here / "expected.npz")["probabilities_0"]
    (probabilities,) = onnxruntime.InferenceSession(model).run(None, {"image_0": data["image_0"]})
    predicted, labels = probabilities.argmax(axis=1), data["label_0"].argmax(axis=1)
    print("predicted", *predicted)
    print("labels   ", *labels)
    print(f"{(predicted == labels).sum()} of {len(labels)} right.")
    print(f"Largest difference from LBANN's probabilities: {np.abs(probabilities - from_lbann).max():.1e}")
    return 0 if np.allclose(probabilities, from_lbann, rtol=1e-4, atol=1e-5) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
