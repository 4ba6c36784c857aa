"""Times, bytes and counts as people read them."""

import math


def human_seconds(seconds: float) -> str:
    """A time to three figures.

    >>> human_seconds(12.345), human_seconds(0.00042)
    ('12.3 s', '420 us')
    """
    seconds = float(f"{seconds:.3g}")
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)
    return f"{seconds / size:g} {unit}"


def human_bytes(count: float) -> str:
    """A number of bytes in binary units.

    >>> human_bytes(512), human_bytes(3 * 2**20)
    ('512 B', '3.0 MiB')
    """
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    unit = ("B", "KiB", "MiB", "GiB", "TiB")[power]
    return f"{count / 1024**power:.{1 if power else 0}f} {unit}"


def human_count(count: float) -> str:
    """A count to three figures.

    >>> human_count(8_030_261_248), human_count(999_999), human_count(640)
    ('8.03B', '1M', '640')
    """
    count = float(f"{count:.3g}")
    power = max(n for n in range(5) if count >= 1000**n or not n)
    return f"{count / 1000**power:g}{('', 'K', 'M', 'B', 'T')[power]}"


def human_number(number: float) -> str:
    """All the digits before the point, and at least three figures.

    >>> human_number(1234567.8), human_number(12.345), human_number(0.0123)
    ('1,234,568', '12.3', '0.0123')
    """
    decimals = max(2 - math.floor(math.log10(number)), 0) if number else 0
    return f"{number:,.{decimals}f}"
