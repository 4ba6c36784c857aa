"""Architectures, as plain Flax NNX modules, and their Hugging Face folders."""

from meshwright.models.encoder_decoder import EncoderDecoder, EncoderDecoderConfig
from meshwright.models.generation import generate
from meshwright.models.gpt2 import GPT2, GPT2Config
from meshwright.models.hub.adapters import save_adapter
from meshwright.models.hub.loading import load
from meshwright.models.hub.saving import save
from meshwright.models.llama import Llama
from meshwright.models.llama_config import LlamaConfig
from meshwright.models.resnet import ResNet, ResNetConfig
from meshwright.models.rotary import RotaryScaling

__all__ = [
    "GPT2",
    "EncoderDecoder",
    "EncoderDecoderConfig",
    "GPT2Config",
    "Llama",
    "LlamaConfig",
    "ResNet",
    "ResNetConfig",
    "RotaryScaling",
    "generate",
    "load",
    "save",
    "save_adapter",
]
