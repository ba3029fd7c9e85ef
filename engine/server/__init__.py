"""A backend for models behind an HTTP server: vLLM, SGLang, llama.cpp, Ollama or another OpenAI-compatible one."""

from .protocol import UNKNOWN_TOKEN
from .run_search import SearchHints
from .server_engine import ServerDescription, ServerEngine
