"""Finding a model's folder: on disk, in a bucket, or else on the Hugging Face Hub."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from meshwright.distributed import watchdog
from meshwright.errors import Error
from meshwright.models.hub import drafts, files
from meshwright.storage import mirror
from meshwright.storage.places import Place, locate

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def with_config(name: str | os.PathLike[str]) -> Path:
    """The model's folder. Of a model that is not on a disk, only the configuration is fetched."""
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"A model is given by its folder or its name on the Hub, not {name!r}.")
    if on_hub(name):
        return fetch(str(name), [files.CONFIG])
    folder = local(locate(name), [files.CONFIG])
    if not (folder / files.CONFIG).is_file():
        fault = (
            f"'{locate(name)}' holds no {files.CONFIG}"
            if folder.exists()
            else f"No folder '{folder}'"
        )
        raise Error(f"{fault}. Give a model's folder, or a name such as 'openai-community/gpt2'.")
    return folder.resolve()


def fetch_rest(name: str | os.PathLike[str], folder: Path) -> None:
    """Add the weights and the tokenizer to the folder that `with_config` gave."""
    if on_hub(name):
        # The folder is named for its commit, so all the files are of one version.
        fetch(str(name), [files.WEIGHTS, files.INDEX, *files.FETCHED], folder.name)
        if missing := [
            shard for shard in files.shard_names(folder) if not (folder / shard).exists()
        ]:
            fetch(str(name), missing, folder.name)
    else:
        local(locate(name))


@watchdog.excused()
def local(folder: Place, wanted: Sequence[str] | None = None) -> Path:
    """A model's folder on a disk. A bucket gives the files that match, or all of the model's."""
    drafts.finish(folder)
    patterns = wanted or (*files.FIRST_READ, files.INDEX, "*.safetensors", *files.FETCHED)

    def matches(name: str) -> bool:
        return any(fnmatchcase(name, x) and name.count("/") == x.count("/") for x in patterns)

    return mirror.local(folder, matches)


def on_hub(name: str | os.PathLike[str]) -> bool:
    return isinstance(name, str) and bool(_HUB_NAME.fullmatch(name)) and not os.path.exists(name)


@watchdog.excused()
def fetch(name: str, wanted: Sequence[str], revision: str | None = None) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise Error(
            f"'{name}' is not a folder, and fetching it from the Hugging Face Hub needs an extra. "
            "Install it with: pip install 'meshwright[hub]'"
        ) from None
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=list(wanted)
        )
    # Its errors have no common base: they come from the file system and from its HTTP client too.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise Error(
            f"'{name}' is not a folder, and the Hugging Face Hub did not give it: {cause}\n"
            "Check the name and the connection. For a gated model, run `hf auth login`."
        ) from error
    return Path(folder)
