"""The largest batches and clusters. A size past these is a slip, and would never finish."""

from meshwright.errors import Error, whole_number

MOST_ROWS = 2**20
LONGEST_SEQUENCE = 2**24
LARGEST_IMAGE = 2**13
"""In pixels along a side."""
MOST_BATCH_VALUES = 2**34
MOST_DEVICES = 2**20


def within(name: str, value: object, most: int) -> int:
    """Return the size `name` as an int, once it is known to be from 1 to `most`."""
    if (size := whole_number(name, value)) > most:
        raise Error(f"{name} is {size:,}, past the limit of {most:,}. Use a smaller one.")
    return size
