"""zstandard, with a checksum, and with the unpacked size checked before anything is allocated."""

import threading

import zstandard

from splitwire_common.errors import TensorError

# Activations have few repeats, so a wider search for them costs time and saves nothing.
_SETTINGS = zstandard.ZstdCompressionParameters.from_level(1, hash_log=8, min_match=7, write_checksum=1)


class _Contexts(threading.local):
    """Contexts are costly to make and not thread-safe."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_SETTINGS)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def pack(*sections: bytes | memoryview) -> bytes:
    """One frame. Each section starts a new block, and so gets code tables of its own."""
    stream = _contexts.compressor.compressobj(size=sum(memoryview(section).nbytes for section in sections))
    pieces = []
    for section in sections:
        pieces += [stream.compress(section), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    return b"".join([*pieces, stream.flush()])


def unpack(packed: bytes, what: str, *, min_bytes: int, max_bytes: int) -> bytes:
    try:
        size = zstandard.frame_content_size(packed)
        if not min_bytes <= size <= max_bytes:
            expected = f"{max_bytes:,}" if min_bytes == max_bytes else f"at most {max_bytes:,}"
            stated = "an unstated number of" if size < 0 else f"{size:,}"
            raise TensorError(f"{what} unpacks to {stated} bytes; expected {expected}")
        return _contexts.decompressor.decompress(packed, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise TensorError(f"{what} is damaged: {error}") from error
