"""The one inference of types, symbolic shapes and small values, and the folding of constants.

It goes node by node, so that a fault is known with its node and spoils nothing after it. Start at `walk.analyse`.
"""
