"""Writes the TensorFlow graph that the converters trace as a LiteRT file of built-in ops."""
