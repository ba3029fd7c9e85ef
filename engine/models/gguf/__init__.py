"""Reading of llama.cpp's GGUF files."""

from .file import GgufFile

__all__ = ["GgufFile"]
