"""A data file's format, by the ending of its name."""

from pathlib import Path

TEXT = (".txt", ".text", ".md", ".rst")
JSON_LINES = (".jsonl", ".ndjson", ".jl", ".jsonlines")
PARQUET = (".parquet", ".pq")
CSV = (".csv", ".tsv")
RECORDS = (*JSON_LINES, ".json", *PARQUET, *CSV)


def ending(path: Path) -> str:
    """The ending that tells a file's format, whether or not it is compressed."""
    return Path(path.name.lower().removesuffix(".gz")).suffix
