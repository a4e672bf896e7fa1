"""One short function for each op, in modules by family. Each is written for the newest version of its op."""
