"""Cuts a part out of a model."""
