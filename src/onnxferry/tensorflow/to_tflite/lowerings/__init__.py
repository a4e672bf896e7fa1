"""One function for each of TensorFlow's ops, which gives it in built-in ops or in simpler ops of TensorFlow."""
