"""The base of the models that have a Hugging Face format."""

from typing import Any

from flax import nnx


class Published(nnx.Module):
    """A model that `mw.models.save` can write."""

    config: Any

    def meshwright_description(self) -> dict[str, Any] | None:
        """What a checkpoint keeps of it, so that `meshwright export` needs no task."""
        from meshwright.models.hub.description import describe

        return describe(self)
