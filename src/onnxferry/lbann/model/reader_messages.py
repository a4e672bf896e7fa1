"""The messages that describe a run's data: its readers and their metadata."""

from onnxferry.lbann.model.schema import Message, wire


class Reader(Message, lenient=True):
    name: str = wire(1)
    role: str = wire(3)


class DataReader(Message, lenient=True):
    reader: tuple[Reader, ...] = wire(2)


class DataSetMetadata(Message, lenient=True):
    pass
