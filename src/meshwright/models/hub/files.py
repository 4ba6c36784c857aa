"""The JSON files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from meshwright.errors import Error
from meshwright.parsing import parse

CONFIG = "config.json"
#: What a library looks for first, in a model's folder and in an adapter's.
FIRST_READ = (CONFIG, "adapter_config.json")
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TEMPLATES = "additional_chat_templates"
"""A folder, with a file for each chat template but the default one."""
#: What belongs with a model but says nothing about its weights. An export keeps these.
COMPANIONS = (
    TEMPLATES,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
#: The same as patterns for the Hub.
FETCHED = (*COMPANIONS, f"{TEMPLATES}/*.jinja")
_MAX_JSON_BYTES = 200_000_000


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, whichever Unicode encoding it was saved in."""
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError(f"it is larger than the limit of {_MAX_JSON_BYTES:,} bytes")
        data = parse(json.loads, path.read_bytes())
    except OSError as error:
        raise Error(f"'{path}' cannot be read: {error.strerror}. Check the folder.") from None
    except ValueError as error:
        raise Error(f"'{path}' is not valid JSON: {error}. Mend it or fetch it again.") from None
    if not isinstance(data, dict):
        raise Error(f"'{path}' holds no JSON object. Fetch it again.")
    return data


def write_json(path: Path, data: dict[str, Any]) -> None:
    """Write a JSON file in the style of transformers."""
    path.write_text(json.dumps(data, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def shard_names(folder: Path) -> list[str]:
    """The files that hold a folder's weights. As in transformers, a single file beats an index."""
    if (folder / WEIGHTS).exists():
        return [WEIGHTS]
    if not (folder / INDEX).exists():
        raise Error(
            f"'{folder}' has no {WEIGHTS} or {INDEX}. Weights in other formats are not read: "
            "load them in transformers, and write them again with save_pretrained."
        )
    files = read_json(folder / INDEX).get("weight_map")
    names: list[Any] = list(files.values()) if isinstance(files, dict) else [None]
    if not all(isinstance(name, str) and name == Path(name).name for name in names):
        raise Error(
            f"'{folder / INDEX}' is damaged: its weight_map must name files in the same folder. "
            "Fetch it again."
        )
    return sorted(set(names))
