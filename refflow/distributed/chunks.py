"""Divides a length among ranks."""


def chunk_bounds(length: int, parts: int, index: int) -> tuple[int, int]:
    """Returns the start and stop of a chunk. The first `length % parts` chunks are one longer."""
    each, extra = divmod(length, parts)
    start = index * each + min(index, extra)
    return start, start + each + (index < extra)
