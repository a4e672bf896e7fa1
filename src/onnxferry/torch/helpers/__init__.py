"""Functions that are copied, as text, into the models that call them. They may use torch and each other, by name."""
