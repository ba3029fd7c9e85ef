"""The parts of an audit that differ when the model is behind a server."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lmextract.base import require
from lmextract.engine import Backend
from lmextract.engine.server import ServerDescription, ServerEngine

from .config import Questions

FINGERPRINT_TOLERANCE = 0.01  # In nats. A server's rounding varies with its batch and its prompt cache.


def describe_server(engine: Backend) -> ServerDescription | None:
    """Return the description of the server behind `engine` after testing it, or None if the model is local."""
    return engine.describe_server() if isinstance(engine, ServerEngine) else None


def is_audited_by_generation(engine: Backend) -> bool:
    """Return whether `engine` is a server without prompt log-probabilities, which scores only some of the tokens."""
    server = describe_server(engine)
    return server is not None and server["method"] == "generation"


def check_server_support(engine: Backend, questions: Questions, of_examples: bool) -> None:
    """Raise `InputError` if `engine` is a server that cannot answer `questions`, or audit examples if `of_examples`."""
    if not isinstance(engine, ServerEngine):
        return
    require(not questions.near_draws, "`near_verbatim` needs a local model, not `server`")
    if is_audited_by_generation(engine):
        cause = f"needs prompt log-probabilities, which `server={engine.client.url}` does not give"
        require(not of_examples, f"an audit of examples {cause}; audit the training text instead")
        require(not questions.control, f"`control` {cause}")
        require(not questions.decoys, f"`exposure` {cause}")


def is_same_served_model(first: Mapping[str, Any] | None, second: Mapping[str, Any] | None) -> bool:
    """Return whether two server descriptions are of the same weights and method. The URL may differ."""
    if first is None or second is None:
        return first is second
    if any(first[key] != second[key] for key in ("model", "api", "method", "has_logprobs")):
        return False
    fingerprints = first["fingerprint"], second["fingerprint"]
    has_same_length = len(fingerprints[0]) == len(fingerprints[1])
    return has_same_length and np.allclose(*fingerprints, rtol=0, atol=FINGERPRINT_TOLERANCE)
