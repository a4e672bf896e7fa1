"""A .tflite file, read as a TensorFlow function, so that it needs no converters of its own."""
