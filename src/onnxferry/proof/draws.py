"""The made-up draws of one comparison: how many there are, and what they aim at."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnxferry.data import flatten
from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.io.saving import tensor_slots
from onnxferry.proof.analysed import AnalysedModel
from onnxferry.proof.domains import thresholds
from onnxferry.proof.runner import Runner
from onnxferry.proof.sample_inputs import Sampler
from onnxferry.proof.search import RECIPES, SIZE_RECIPES, Draw, Recipe, first_draw, further_draws
from onnxferry.proof.trial import INQUIRY_SECONDS, Terms
from onnxferry.runtime import isolation
from onnxferry.runtime.remote import Values

# A model beyond one of these is dear to run, and gets fewer draws. One whose first run is slow gets fewer still.
_MOST_NODES, _MOST_WEIGHTS, _MOST_ELEMENTS = 500, 2_000_000, 100_000
_FURTHER_IF_DEAR, _FURTHER_IF_SLOW, _SLOW_SECONDS = 7, 2, 10.0
_LOOP_SECONDS, _MOST_NESTED_TRIPS = 5.0, 50
# Sizes that a model tests for get draws of their own. In a dear one, only those that the conversion brought in.
_MOST_TESTED_SIZES, _LARGEST_TESTED_SIZE, _LARGEST_IF_DEAR = 4, 5000, 130


def sampler_for(
    analysed: AnalysedModel, result: AnalysedModel | None, terms: Terms, *, with_sizes: bool = True
) -> tuple[Sampler, list[Recipe]]:
    """What makes inputs for the original. They aim at the numbers that it or the result tests for."""
    numbers, counts = thresholds(analysed, analysed.nodes)
    new_numbers, new_counts = ([], []) if result is None else thresholds(result, result.nodes)
    numbers = [number for number in new_numbers if number not in numbers] + numbers
    new_counts = [count for count in new_counts if count not in counts]
    settings = terms.settings
    dims, shapes = (settings.dims, settings.shape) if with_sizes else (None, None)
    is_narrowed = terms.narrowed_to is not None
    sampler = Sampler(analysed, settings.seed, dims, shapes, numbers[:32], is_narrowed, terms.largest_integer)
    weights = sum(slot.tensor.size for slot in tensor_slots(analysed.model))
    recipes = RECIPES + SIZE_RECIPES if sampler.sizes.free else RECIPES
    counts, largest = new_counts + counts, _LARGEST_TESTED_SIZE
    if len(analysed.nodes) > _MOST_NODES or weights > _MOST_WEIGHTS:
        recipes, counts, largest = RECIPES[:_FURTHER_IF_DEAR], new_counts, _LARGEST_IF_DEAR
    tested = [count for count in counts if 1 < count <= largest][:_MOST_TESTED_SIZES]
    symbols = max(min(len(sampler.sizes.free), 4), 1)
    # A branch for a size of 1 may test for another size in turn.
    has_branch = 1 in counts and symbols > 1 and any(node.op_type == "If" for node in analysed.nodes)
    aimed = [
        Recipe("wide", tuple(size if place == chosen else other for place in range(symbols)), count=size + 1)
        for count in tested
        for size in (count, count + 1)
        for chosen in range(symbols)
        for other in ((2, 1) if has_branch else (2,))
    ]
    return sampler, [*recipes, *aimed]


def seconds_for_made_up(analysed: AnalysedModel, timeout: float) -> float:
    """The time limit of a run on made-up inputs, which may make a Loop endless."""
    return min(timeout, INQUIRY_SECONDS) if any(node.op_type == "Loop" for node in analysed.nodes) else timeout


def made_up_draws(original: Runner, sampler: Sampler, recipes: Sequence[Recipe], terms: Terms) -> Iterator[Draw]:
    """Raises OnnxferryError if the original takes none."""
    loops = [node for node in sampler.analysed.nodes if node.op_type == "Loop"]
    limit, took = seconds_for_made_up(sampler.analysed, terms.settings.timeout), 0.0

    def run(feeds: Values) -> Values:
        nonlocal took
        original.open()
        start = time.monotonic()
        with isolation.time_limit(limit):
            results = original.on_this_runtime(feeds)
        took = time.monotonic() - start
        return results

    errors: list[OnnxferryError] = []
    original.open()
    while True:
        try:
            first = first_draw(sampler, run)
            break
        except OnnxferryError as error:
            errors.append(error)
            if original.is_lost or not original.move_on():
                raise errors[0] from None
    if took > _SLOW_SECONDS:
        recipes = recipes[:_FURTHER_IF_SLOW]
    elif sum(array.size for array in flatten(first.feeds).values()) > _MOST_ELEMENTS:
        recipes = recipes[:_FURTHER_IF_DEAR]
    if any(inner.op_type == "Loop" and inner is not loop for loop in loops for inner in scopes.nodes([loop])):
        recipes = [replace(recipe, count=min(recipe.count, _MOST_NESTED_TRIPS)) for recipe in recipes]
    # Extreme values may make a Loop endless. Such a draw is given up soon.
    patience = max(_LOOP_SECONDS, 100 * took) if loops else max(terms.inquiry_seconds, 20 * took)
    limit = min(terms.settings.timeout, patience)
    yield first
    yield from further_draws(sampler, first, recipes, run)
