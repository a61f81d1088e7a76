"""Compresses what a node sends in bulk: its reports, and the chunks of its captures."""

from mltop.recording.zstd import zstd


def pack(data: bytes, like: bytes = b"") -> bytes:
    """Return a frame. It only refers to what the data has in common with `like`, which unpacking then needs too."""
    return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}, zstd_dict=_prefix(like))


def unpack(frame: bytes, most_bytes: int, like: bytes = b"") -> bytes:
    """Return a frame's content. Raises ValueError."""
    decompressor = zstd.ZstdDecompressor(_prefix(like))
    try:
        data = decompressor.decompress(frame, most_bytes + 1)
    except zstd.ZstdError:
        raise ValueError("a piece is damaged") from None
    # A chunk is spooled as it came, and a frame can be padded.
    if not decompressor.eof or len(data) > most_bytes or len(frame) > 2 * most_bytes:
        raise ValueError("a piece is cut off, or too large")
    return data


def _prefix(like: bytes) -> tuple[zstd.ZstdDict, int] | None:
    return zstd.ZstdDict(like, is_raw=True).as_prefix if like else None
