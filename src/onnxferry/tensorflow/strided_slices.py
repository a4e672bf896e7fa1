"""Reads the masks of TensorFlow's StridedSlice."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

#: The op's attributes, in the order in which `slice_entries` takes them.
MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


class SliceEntry(NamedTuple):
    """What stands between two commas of a subscript."""

    #: Its place in the vectors of bounds, and the input's axis that it cuts or stands before.
    place: int
    axis: int
    is_new_axis: bool
    #: A single index, which drops the axis.
    is_index: bool
    has_begin: bool
    has_end: bool


def slice_entries(
    count: int, rank: Callable[[], int], begin: int, end: int, ellipsis: int, new_axis: int, shrink_axis: int
) -> Iterator[SliceEntry]:
    """All but an ellipsis. Only that needs the input's rank."""
    axis, new_axis = 0, new_axis & ~ellipsis
    for place in range(count):
        bit = 1 << place
        if ellipsis & bit:
            axis += rank() - (count - 1 - new_axis.bit_count())
        else:
            yield SliceEntry(place, axis, bool(new_axis & bit), bool(shrink_axis & bit), not begin & bit, not end & bit)
            axis += not new_axis & bit
