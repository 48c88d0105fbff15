"""Random access to the records of a prepared TensorFlow Datasets split."""

from collections.abc import Sequence
from typing import Any

import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2

from flax_xla_ops.training.data.fingerprints import digest


class StoredSplit:
    """Gives each record's fields as stored.

    TFDS's own decoding is slower, and would also decode the features that go unused.
    """

    def __init__(self, builder: tfds.core.DatasetBuilder, split: str) -> None:
        self._name = f"the split {split!r} of {builder.data_dir}"
        self._source = builder.as_data_source(
            split,
            deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES,
            file_format=tfds.core.FileFormat.ARRAY_RECORD,
        )
        self.count = len(self._source)
        (self.first,) = self.read([0])
        # A set's version changes with its examples. The rest catches a rebuilt set of one's own.
        size = int(builder.info.splits[split].num_bytes)
        fields = (self.first[key].SerializeToString() for key in sorted(self.first))
        self.fingerprint = digest(builder.info.full_name, split, self.count, size, *fields)

    def read(self, indices: Sequence[int]) -> list[Any]:
        try:
            records = self._source.__getitems__(indices)
        except (RuntimeError, IndexError) as error:
            raise OSError(f"Cannot read {self._name}: {' '.join(str(error).split())}") from error
        return [tf_example_pb2.Example.FromString(record).features.feature for record in records]
