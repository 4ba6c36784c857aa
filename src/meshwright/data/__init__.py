"""Batches from files, as Grain datasets."""

from meshwright.data.chats import chat_batches
from meshwright.data.images import image_batches
from meshwright.data.text import text_batches

__all__ = ["chat_batches", "image_batches", "text_batches"]
