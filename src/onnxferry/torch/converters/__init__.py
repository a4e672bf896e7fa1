"""One function for each op. It returns the Python code of the outputs."""
