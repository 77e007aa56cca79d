"""How a length is divided between ranks."""


def bounds(length: int, parts: int, index: int) -> tuple[int, int]:
    """Where a part starts and stops. The first `length % parts` have one more than the others."""
    each, extra = divmod(length, parts)
    start = index * each + min(index, extra)
    return start, start + each + (index < extra)
