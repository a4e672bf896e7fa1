"""Records what a model computes, and compares it with another run."""
