"""The few frame sizes that clips are sorted into, so that they can share batches."""

import math
from functools import cache

from dsv.media import Size

_COMMON_ASPECTS = (1, 4 / 3, 3 / 4, 16 / 9, 9 / 16, 21 / 9, 9 / 21)
_SAME_ASPECT = math.log(1.1)


def _distance(first: float, second: float) -> float:
    return abs(math.log(first / second))


def _size_for(aspect: float, area: int, multiple: int) -> Size:
    def around(side: float) -> list[int]:
        return [max(1, way(side / multiple)) * multiple for way in (math.floor, math.ceil)]

    def error(size: Size) -> float:
        return _distance(size.aspect, aspect) + _distance(size.width * size.height, area)

    widths, heights = around(math.sqrt(area * aspect)), around(math.sqrt(area / aspect))
    return min((Size(width, height) for width in widths for height in heights), key=error)


@cache
def bucket_sizes(size: Size, multiple: int) -> tuple[Size, ...]:
    """Returns `size`, its transpose, and a size of similar area for other common aspect ratios."""
    given = [size, Size(size.height, size.width)]
    others = [
        _size_for(aspect, size.width * size.height, multiple)
        for aspect in _COMMON_ASPECTS
        if all(_distance(aspect, bucket.aspect) > _SAME_ASPECT for bucket in given)
    ]
    return tuple(dict.fromkeys(given + others))


def nearest_bucket(aspect: float, buckets: tuple[Size, ...]) -> Size:
    """The bucket that crops the least from a picture of that aspect ratio."""
    return min(buckets, key=lambda bucket: _distance(bucket.aspect, aspect))
