"""The built-in ops. Each `Op` at the top level of a module below this package is found by the registry."""
