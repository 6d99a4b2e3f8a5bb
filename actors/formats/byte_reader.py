"""The bytes of stored tensors, without torch."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping

from pissa_serve.actors.formats.quantized_entries import stored_tensors
from pissa_serve.actors.formats.tensor_files import TensorEntry
from pissa_serve.actors.storage.hub import HubRepository
from pissa_serve.actors.storage.store import CHUNK_BYTES, ObjectStore

BLOCK_BYTES = 2 * 2**20
CACHED_BLOCKS = 4
READ_AHEAD_BYTES = CACHED_BLOCKS * BLOCK_BYTES


class ByteReader:
    """From a remote store, small reads fetch a whole block, which then serves their neighbours. For one thread."""

    def __init__(self, store: ObjectStore | HubRepository, entries: Mapping[str, TensorEntry]) -> None:
        self.entries = entries
        self.stored = stored_tensors(entries)
        """What has bytes: the same, but with codes and scales in place of each quantized tensor."""
        self.files_read: set[str] = set()
        self._store = store
        self._blocks: OrderedDict[tuple[str, int], bytes] = OrderedDict()
        self._ends: dict[str, int] = {}
        for entry in self.stored.values():
            self._ends[entry.file] = max(self._ends.get(entry.file, 0), entry.offset + entry.nbytes)

    def read_into(self, name: str, start: int, buffer: memoryview) -> None:
        """Fill the buffer with the tensor's bytes from `start` on."""
        entry = self.stored[name]
        offset = entry.offset + start
        self.files_read.add(entry.file)
        if not self._store.remote or len(buffer) > BLOCK_BYTES // 2:
            self._store.read_into(entry.file, offset, buffer)
            return
        while buffer:
            number, within = divmod(offset, BLOCK_BYTES)
            piece = memoryview(self._block(entry.file, number))[within : within + len(buffer)]
            buffer[: len(piece)] = piece
            buffer, offset = buffer[len(piece) :], offset + len(piece)

    def chunks(self, name: str) -> Iterator[bytearray]:
        """All of a tensor's bytes, in pieces that hold whole elements."""
        size = self.stored[name].nbytes
        for start in range(0, size, CHUNK_BYTES):
            chunk = bytearray(min(CHUNK_BYTES, size - start))
            self.read_into(name, start, memoryview(chunk))
            yield chunk

    def _block(self, file: str, number: int) -> bytes:
        if (file, number) not in self._blocks:
            if len(self._blocks) == CACHED_BLOCKS:
                self._blocks.popitem(last=False)
            offset = number * BLOCK_BYTES
            size = min(BLOCK_BYTES, self._ends[file] - offset)
            self._blocks[file, number] = self._store.read_range(file, offset, size)
        self._blocks.move_to_end((file, number))
        return self._blocks[file, number]
