"""Answers questions about a run's data from its readers and metadata."""

from collections.abc import Sequence
from pathlib import Path

from onnxferry.lbann.data.file_shapes import FILE_READERS, file_dims
from onnxferry.lbann.data.jag import JAG_READERS, Jag, JagSizes
from onnxferry.lbann.data.pipelines import Pipelines
from onnxferry.lbann.data.preprocessing import Preprocessing
from onnxferry.lbann.data.stated_shapes import STATED_SHAPES
from onnxferry.lbann.data.unknown import UnknownShapeError
from onnxferry.lbann.model.network import Dims
from onnxferry.lbann.model.reader_messages import DataReader, DataSetMetadata, Reader

# LBANN takes shapes from the first of these roles that has a reader.
_SHAPE_ROLES = ("train", "validate", "test", "tournament")
_INFERENCE_ROLES = ("test", "validate", "train", "tournament")
_FIELDS = {"samples": "samples", "label_reconstruction": "samples", "labels": "labels", "responses": "responses"}
_OPAQUE_READERS = {
    "python": "gets its sample shape from code, which is never run",
    "python_dataset": "gets its sample shape from a pickled object, which is never loaded",
    "smiles": "gets its sequence length from LBANN's command line",
    "imagenet_patches": "stacks a number of patches that its file does not state",
    **dict.fromkeys(
        ("hdf5", "cosmoflow_hdf5", "hdf5_data_reader"), "gets its shapes from HDF5 files, which are not read"
    ),
    **dict.fromkeys(
        ("jag", "mesh", "pilot2_molecular_reader", "ras_lipid"),
        "works its shapes out while it loads its data",
    ),
}


class DataSource:
    """`folders` are searched for relative data file names.

    `before_0_100` says whether the run is of LBANN 0.99 or earlier. If that is unknown, what depends on it is refused.
    """

    def __init__(
        self,
        readers: DataReader | None,
        metadata: DataSetMetadata | None,
        folders: Sequence[Path],
        *,
        before_0_100: bool | None = None,
    ) -> None:
        self._readers = readers.reader if readers else ()
        self._metadata = metadata
        self._folders = tuple(folders)
        self._before_0_100 = before_0_100

    def dims(self, field: str) -> Dims:
        """The dims, without the batch, of an input layer that reads `field`."""
        reader = self._reader(_SHAPE_ROLES)
        if reader is None:
            raise UnknownShapeError("no data reader was given")
        if field not in _FIELDS:
            raise UnknownShapeError(f"no data reader states the shape of the data field {field!r}")
        dims = self._reported_dims(reader, _FIELDS[field])
        if min(dims) < 1:
            raise UnknownShapeError(f"the {reader.name} reader at {reader.place} gives {field} the shape {list(dims)}")
        return dims

    def slice_points(self, category: str) -> tuple[int, ...]:
        """What `get_slice_points_from_reader` stands for."""
        if category not in ("independent", "dependent", "INDEPENDENT", "DEPENDENT"):
            raise UnknownShapeError(f'a reader has "independent" and "dependent" slice points, but no {category!r}')
        jag = Jag(self._reader(_SHAPE_ROLES), self._metadata)
        # Before 0.100, both words gave the independent variables' points.
        if category.lower() == "independent" or self._before_0_100:
            return jag.slice_points("independent")
        points = jag.slice_points("dependent")
        if self._before_0_100 is None and points != jag.slice_points("independent"):
            raise UnknownShapeError(
                "the dependent slice points changed in LBANN 0.100 (give the release with --lbann-version)"
            )
        return points

    def jag_sizes(self) -> JagSizes:
        return Jag(self._reader(_SHAPE_ROLES), self._metadata).sizes()

    def preprocessing(self, dims: Dims) -> Preprocessing | None:
        """What happens to `samples` on their way to an input layer of these dims, if anything is known."""
        reader = self._reader(_INFERENCE_ROLES)
        if reader is None:
            return None
        return Pipelines(reader, self._metadata, self._folders, self._before_0_100).preprocessing(tuple(dims))

    def _reported_dims(self, reader: Reader, field: str) -> Dims:
        if reader.name in STATED_SHAPES:
            return STATED_SHAPES[reader.name](reader, field)
        if reader.name in FILE_READERS:
            return file_dims(reader, field, self._folders)
        if reader.name in JAG_READERS:
            return Jag(reader, self._metadata).dims(reader, field)
        if reader.name in _OPAQUE_READERS:
            raise UnknownShapeError(f"the {reader.name} reader {_OPAQUE_READERS[reader.name]}")
        raise UnknownShapeError(f"the reader {reader.name!r} at {reader.place} is not one of LBANN 0.98 to 0.105")

    def _reader(self, roles: Sequence[str]) -> Reader | None:
        # A later reader replaces an earlier one of the same role.
        by_role = {reader.role: reader for reader in self._readers}
        return next((by_role[role] for role in roles if role in by_role), next(iter(self._readers), None))
