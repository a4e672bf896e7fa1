"""How the JAG readers pack a simulation's images, scalars and inputs into one vector."""

import enum
import itertools
import math
import re
from dataclasses import dataclass

from onnxferry.lbann.data.image_dims import ImageDims, stated_dims
from onnxferry.lbann.data.stated_shapes import not_delivered
from onnxferry.lbann.data.unknown import UnknownShapeError
from onnxferry.lbann.model.network import Dims
from onnxferry.lbann.model.reader_messages import DataSetMetadata, JagSchema, Reader

JAG_READERS = ("jag_conduit", "jag_conduit_hdf5")
# jag_conduit_hdf5 has this compiled in, whatever size its files state.
_HDF5_CHANNEL_SIZE = 64 * 64


class Piece(enum.Enum):
    JAG_Image = "1"
    JAG_Scalar = "2"
    JAG_Input = "3"


@dataclass(frozen=True)
class JagSizes:
    """The number of entries that each part of a sample has, over all views and channels."""

    images: int
    scalars: int
    inputs: int


class Jag:
    def __init__(self, reader: Reader | None, metadata: DataSetMetadata | None) -> None:
        if metadata is None or metadata.schema is None:
            raise UnknownShapeError("the JAG sizes are in the data set's metadata file (give it with --metadata FILE)")
        self.schema: JagSchema = metadata.schema
        self._reader = reader if reader is not None and reader.name in JAG_READERS else None
        if self._reader is None:
            self._is_hdf5 = bool(self.schema.image_views) and not self.schema.jag_image_keys
        else:
            self._is_hdf5 = self._reader.name == "jag_conduit_hdf5"

    def dims(self, reader: Reader, field: str) -> Dims:
        if field == "samples" and self._is_hdf5:
            return (sum(self.size(piece) for piece in Piece),)
        if field == "samples":
            return (self.slice_points("independent")[-1],)
        if self._is_hdf5 or (field == "labels" and not reader.gan_labelling):
            raise not_delivered(reader, field)
        if field == "labels":
            return (2,)
        if (size := self.slice_points("dependent")[-1]) != 1:
            raise UnknownShapeError(f"the jag_conduit reader announces 1 response but delivers {size}")
        return (1,)

    def sizes(self) -> JagSizes:
        return JagSizes(*(self.size(piece) for piece in Piece))

    def slice_points(self, category: str) -> tuple[int, ...]:
        sizes = (sum(self.size(piece) for piece in group) for group in self.groups(category))
        return tuple(itertools.accumulate(sizes, initial=0))

    def groups(self, category: str) -> list[list[Piece]]:
        groups = self.schema.independent if category == "independent" else self.schema.dependent
        if not groups:
            raise UnknownShapeError(f"the metadata at {self.schema.place} lists no {category} variables")
        return [[self._piece(name) for name in group.pieces] for group in groups]

    def size(self, piece: Piece) -> int:
        if self._is_hdf5:
            return self._hdf5_size(piece)
        if piece is Piece.JAG_Image:
            return len(self.keys(piece)) * math.prod(self.image_dims())
        return len(self.keys(piece))

    def keys(self, piece: Piece) -> tuple[str, ...]:
        """LBANN's key filters act only on the keys that it finds in the data, so these are final."""
        name = f"{piece.name.lower()}_keys"
        keys: tuple[str, ...] = getattr(self.schema, name)
        if not keys:
            raise UnknownShapeError(f"the metadata at {self.schema.place} has no {name}, so only the data tells them")
        return keys

    def image_dims(self) -> ImageDims:
        stated = stated_dims(self._reader) if self._reader else ImageDims()
        dims = ImageDims(
            stated.channels or self.schema.image_num_channels or 1,
            stated.height or self.schema.image_height,
            stated.width or self.schema.image_width,
        )
        if min(dims) > 0:
            return dims
        if self._reader is None:
            raise UnknownShapeError(
                "the metadata has no image size, which before LBANN 0.100 was in the jag_conduit reader "
                "(give its file with --reader FILE)"
            )
        raise UnknownShapeError("neither the jag_conduit reader nor the metadata states the image size")

    def _hdf5_size(self, piece: Piece) -> int:
        if piece is Piece.JAG_Image:
            views = re.findall(r"\([^)]*\)", self.schema.image_views)
            return len(views) * len(self.schema.image_channels.split()) * _HDF5_CHANNEL_SIZE
        return len((self.schema.scalar_keys if piece is Piece.JAG_Scalar else self.schema.input_keys).split())

    def _piece(self, name: str) -> Piece:
        for piece in Piece:
            if name in (piece.name, piece.value):
                return piece
        raise UnknownShapeError(f"the metadata at {self.schema.place} has the unknown piece {name}")
