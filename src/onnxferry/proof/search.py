"""Finds made-up inputs that a model takes, by running it: a first set, and then sets that differ from that one."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from onnxferry import ort_messages
from onnxferry.data import describe_data
from onnxferry.errors import OnnxferryError, RunError, listed
from onnxferry.proof.sample_inputs import Kind, Sampler, Style
from onnxferry.proof.sizes import OTHER_AXES, Sizes
from onnxferry.runtime.isolation import WorkerLostError
from onnxferry.runtime.remote import Values

Run = Callable[[Values], Values]

_MOST_TRIES, _MOST_TRIES_A_DRAW, _MOST_CRASHES = 80, 5, 2
_ROUND_SIZES = (8, 16, 32, 64, 128, 224, 256, 512)
_LARGEST_GUESS = 4096
# A draw has at most this many elements, or 8 times those of the first.
_MOST_ELEMENTS = 2**20


@dataclass(frozen=True)
class Recipe:
    """How a draw differs from the first."""

    kind: Kind
    #: For the symbols in turn. Empty for the sizes of the first draw.
    sizes: tuple[int, ...] = ()
    count: int = 3


# The most telling come first, since a model that is dear to run gets only those.
RECIPES: tuple[Recipe, ...] = (
    Recipe("wide", (3, 7, 5, 4, 6), count=7),
    Recipe("plain", (1,), count=1),
    Recipe("large", (4, 2, 6, 9, 3), count=2),
    Recipe("tied", (2, 8, 4, 3, 5), count=4),
    Recipe("tiny", (1, 5, 4, 2, 3), count=5),
    Recipe("positive", (2, 17, 10, 3, 4), count=19),
    Recipe("negative", (5, 1, 3, 1, 2), count=0),
    Recipe("borderline", (6, 9, 2, 5, 3), count=6),
    Recipe("huge", (3, 4, 1, 2, 5), count=3),
    Recipe("wide", (2, 70, 3, 2, 3), count=70),
    Recipe("wide", (33, 2, 16, 2, 1), count=33),
    Recipe("tied", (8, 16, 8, 4, 2), count=8),
    Recipe("plain", (3, 3, 40, 2, 2), count=300),
    Recipe("large", (7, 12, 1, 6, 1), count=12),
    Recipe("plain", (2, 300, 2, 1, 2), count=130),
)
#: For a model with free sizes. With the others, they give the first two axes every size up to 16. Extreme values
#: may saturate an output, so each size also gets moderate ones.
SIZE_RECIPES = (
    Recipe("wide", (9, 6, 7, 3, 2), count=9),
    Recipe("tied", (10, 11, 6, 2, 3), count=10),
    Recipe("negative", (11, 13, 1, 4, 2), count=11),
    Recipe("plain", (12, 14, 3, 1, 2), count=13),
    Recipe("positive", (13, 15, 2, 3, 1), count=14),
    Recipe("borderline", (14, 10, 9, 2, 1), count=15),
    Recipe("plain", (15, 1, 11, 1, 1), count=16),
    Recipe("wide", (16, 1, 1, 7, 6), count=17),
    Recipe("plain", (4, 5, 2, 3, 1), count=2),
    Recipe("plain", (7, 4, 3, 1, 2), count=5),
    Recipe("wide", (1, 12, 4, 2, 3), count=12),
    Recipe("large", (9, 14, 2, 1, 3), count=16),
)


@dataclass(frozen=True)
class Draw:
    """One set of inputs, with what the original gives for it."""

    feeds: Values
    results: Values
    #: None for inputs that the user gave.
    style: Style | None = None
    sizes: Sizes | None = None
    has_guesses: bool = False

    def __str__(self) -> str:
        kind = "given" if self.style is None else "made-up" if self.style.kind == "plain" else self.style.kind
        return f"{kind} values in {describe_feeds(self.feeds)}"


def describe_feeds(feeds: Values) -> str:
    return listed((f"{name} {describe_data(data)}" for name, data in feeds.items()), 4) or "no inputs"


def first_draw(sampler: Sampler, run: Run) -> Draw:
    """Starts from the sizes that the analysis allows. Where the run fails, it tries others, best first.

    A change that leads to an error of another wording has got further, so the search goes on from there.

    Raises:
        RunError: No inputs were found. It has the error on the first that were tried.
    """
    order = itertools.count()
    queue = [(0, next(order), sizes, Style()) for sizes in sampler.sizes.near(sampler.sizes.by_axis())]
    tried: set[object] = set()
    wordings: set[str] = set()
    first_error, crashes = "", 0
    while queue and len(tried) < _MOST_TRIES:
        rank, _, wanted, style = heapq.heappop(queue)
        sizes = next(sampler.sizes.near(wanted))
        key = style, *sorted(sizes.items())
        if key in tried or (tried and _elements(sampler, sizes) > 8 * _MOST_ELEMENTS):
            continue
        tried.add(key)
        feeds = sampler.feeds(sizes, style)
        try:
            return Draw(feeds, run(feeds), style, sizes, sampler.guesses_integers)
        except OnnxferryError as error:
            first_error = first_error or f"{error}\nThe made-up inputs may not fit each other: {describe_feeds(feeds)}."
            wording = ort_messages.wording(str(error))
            rank += 1 if wording in wordings else -1 if wordings else 0
            wordings.add(wording)
            for change, changed_style in _changes(sampler, sizes, style, str(error)):
                heapq.heappush(queue, (rank, next(order), sizes | change, changed_style))
            if isinstance(error, WorkerLostError):
                crashes += 1
                if error.failure.kind == "hung" or crashes == _MOST_CRASHES:
                    break
    if not sampler.analysed.inputs:
        raise RunError(first_error.rpartition("\n")[0])
    raise RunError(f"{first_error} Size them with --dim NAME=SIZE or --shape, or give --inputs.")


def further_draws(sampler: Sampler, first: Draw, recipes: Sequence[Recipe], run: Run) -> Iterator[Draw]:
    """One for each recipe for which the model takes some sizes."""
    assert first.style is not None
    assert first.sizes is not None
    limit, losses = max(_MOST_ELEMENTS, 8 * _elements(sampler, first.sizes)), 0
    for number, recipe in enumerate(recipes if sampler.analysed.inputs else (), 1):
        style = Style(recipe.kind, number, recipe.count, first.style.steering)
        for sizes in _sizes_for(sampler, first.sizes, recipe, number, limit):
            feeds = sampler.feeds(sizes, style)
            try:
                results = run(feeds)
            except WorkerLostError:
                if (losses := losses + 1) == _MOST_CRASHES:
                    return
                break
            except OnnxferryError:
                continue
            yield Draw(feeds, results, style, sizes, sampler.guesses_integers)
            break


def _sizes_for(sampler: Sampler, working: Sizes, recipe: Recipe, number: int, limit: int) -> list[Sizes]:
    """What to try, from the sizes that differ most from the working ones to those themselves."""
    space, ladder = sampler.sizes, recipe.sizes
    if not space.free or not ladder:
        return [working]
    distinct = {name: ladder[place % len(ladder)] for place, name in enumerate(space.free)}
    # A size that had to be large is a multiple of a stride, or else the only one that fits.
    large = [name for name in space.free if working[name] > OTHER_AXES]
    larger = {name: working[name] * (1 + (number + place) % 3) for place, name in enumerate(large)}
    kept = {name: working[name] for name in large}
    first, *for_bodies = space.near(distinct | (larger if max(ladder) > 1 else {}))
    others = (next(space.near(wanted)) for wanted in (distinct | kept, space.by_axis(ladder) | kept))
    single = {name: 1 for name in space.free if space.is_first_axis(name)}
    candidates = [first, *others, *for_bodies, next(space.near(distinct | kept | single))]
    unique = {tuple(sorted(sizes.items())): sizes for sizes in candidates if _elements(sampler, sizes) <= limit}
    return [*[sizes for sizes in unique.values() if sizes != working][:_MOST_TRIES_A_DRAW], working]


def _changes(sampler: Sampler, sizes: Sizes, style: Style, error: str) -> Iterator[tuple[Sizes, Style]]:
    """What might help. A runtime's error mostly holds the size that it got, and the one that it wanted."""
    space = sampler.sizes
    numbers = [number for number in dict.fromkeys(ort_messages.numbers(error)) if 0 < number <= _LARGEST_GUESS]
    inner = [name for name in space.free if not space.is_first_axis(name)]
    suspects = [name for name in reversed(space.free) if sizes[name] in numbers]
    wanted = [{name: number} for number in reversed(numbers[-4:]) for name in suspects[:4]]
    wanted += [dict.fromkeys(space.free, 1), *({name: 1} for name in space.free[:6])]
    steerings = [steering for steering in (1, 0, 2) if style.steering is None and _can_steer(sampler)]
    later = [dict.fromkeys(inner or space.free, size) for size in _ROUND_SIZES]
    later += [{name: sizes[a] + sizes[b]} for name in inner[:4] for a, b in itertools.combinations(inner[:4], 2)]
    yield from ((change, style) for change in wanted)
    yield from (({}, replace(style, steering=steering)) for steering in steerings)
    yield from ((change, style) for change in later)


def _can_steer(sampler: Sampler) -> bool:
    return any(value.dtype and value.dtype.is_integer() for value in sampler.analysed.inputs)


def _elements(sampler: Sampler, sizes: Sizes) -> int:
    return sum(math.prod(sampler.sizes.shape(str(value.name), sizes)) for value in sampler.analysed.inputs)
