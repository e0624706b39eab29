"""Finding a table's repeated ids on workers. Pieces deal their ids into buckets, and a task checks each."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pvdask._loops.chunks import hash_texts
from pvdask.io.location import Location
from pvdask.io.store import ids
from pvdask.parallel import tasks

_IDS_A_BUCKET = 2**21
_NAMED = 3
_SCHEMA = pa.schema({"id": pa.string()})


@dataclass(frozen=True)
class IdBuckets:
    """A file for each piece, of where its buckets start and then of the buckets."""

    folder: Location
    count: int

    @classmethod
    def of(cls, folder: Location, n_rows: int) -> "IdBuckets":
        return cls(folder, -(-n_rows // _IDS_A_BUCKET))

    def deal(self, piece: int, texts: pa.Array) -> None:
        borders = np.array([0, len(texts)])
        if self.count > 1:
            buckets = (hash_texts(*ids.text_buffers(texts)) % self.count).astype(np.uint16)
            texts = texts.take(np.argsort(buckets, kind="stable"))
            borders = np.cumsum([0, *np.bincount(buckets, minlength=self.count)])
        batch = pa.record_batch([texts], schema=_SCHEMA)
        parts = [batch[borders[n] : borders[n + 1]].serialize() for n in range(self.count)]
        starts = np.cumsum([8 * (self.count + 1), *map(len, parts)], dtype="<i8")
        (self.folder / str(piece)).write(b"".join([starts.tobytes(), *parts]))

    def repeated(self, n_pieces: int) -> tuple[list[str], int]:
        """A few of the ids that occur more than once, and how many there are."""
        found = tasks.run_each("check-ids", self._check, [(n, n_pieces) for n in range(self.count)])
        return [name for names, _ in found for name in names][:_NAMED], sum(count for _, count in found)

    def _check(self, bucket: int, n_pieces: int) -> tuple[list[str], int]:
        parts = []
        for file in (self.folder / str(piece) for piece in range(n_pieces)):
            start, stop = np.frombuffer(file.read(8 * bucket, 8 * bucket + 16), "<i8").tolist()
            parts.append(pa.ipc.read_record_batch(pa.py_buffer(file.read(start, stop)), _SCHEMA).column(0))
        repeated = ids.repeated(pa.concat_arrays(parts))
        return repeated[:_NAMED], len(repeated)
