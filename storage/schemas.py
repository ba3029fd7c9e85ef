"""The stored fields and the Arrow schemas. A change here needs a new format version and a step in `migrations.py`.

Each Arrow schema is a module attribute, such as `schemas.FINDINGS`. It is built on first access, so that importing this
module does not import pyarrow.
"""

import hashlib
import json
from functools import cache
from typing import Any

FORMAT_VERSIONS = {"run": 2, "ranker": 2, "audit": 3}  # The engine defines that of an adapter.

# The attributes that are stored for each kind of object.
FIELDS = {
    "run": ("settings", "data", "recipe", "ranked_by", "ranked_with", "texts", "versions", "timings"),
    "audit": ("settings", "sources", "summary", "versions"),
    "greedy": ("candidates", "stop_at_end"),
    "beam": ("candidates", "stop_at_end", "beams"),
    "search": ("candidates", "stop_at_end", "beams", "floor", "gap"),
    "sample": ("candidates", "stop_at_end", "keep", "top_k", "top_p", "temperature"),
    "contrastive": ("candidates", "stop_at_end", "keep", "top_k", "alpha", "score_temperature"),
    "lora": ("epochs", "focus", "batch", "learning_rate", "worst_weight", "rank", "layers"),
    "soft-prompt": ("epochs", "focus", "batch", "learning_rate", "worst_weight", "prompt_length"),
    "method": ("classifier", "text_features", "time_budget", "features"),
    "candidates": (
        *("example_id", "tokens", "token_logprobs", "token_margins"),
        *("token_entropies", "token_states", "token_scores", "count", "distinct"),
    ),
}


def get_stored_fields(instance: Any, kind: str | None = None) -> dict[str, Any]:
    """Return the stored fields of `instance`. `kind` defaults to the `name` of a strategy or a tuning method."""
    return {name: getattr(instance, name) for name in FIELDS[kind or instance.name]}


def compute_ranker_checksum(ranker: dict[str, Any]) -> str:
    """Return the SHA-256 of the content of a `ranker` document."""
    content = {name: ranker[name] for name in ("method", "features", "fitting", "parts")}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def __getattr__(name: str) -> Any:
    """Return the Arrow schema with this `name`."""
    if not name.isupper() or name not in _build_arrow_schemas():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _build_arrow_schemas()[name]


@cache
def _build_arrow_schemas() -> dict[str, Any]:
    """Build the `pa.Schema` of each table that is written row by row. `docs/formats.md` describes the columns."""
    import pyarrow as pa

    int_list = pa.list_(pa.int32())
    float_list = pa.list_(pa.float32())
    location = {"source": pa.string(), "record": pa.int64(), "id": pa.string()}
    character_range = {"start": pa.int64(), "end": pa.int64()}
    detection = {
        "text": pa.string(),
        "tokens": pa.int64(),
        "kind": pa.string(),
        "greedy": pa.bool_(),
        "chance": pa.float64(),
        "chance_a_draw": pa.float64(),
        "logprob": pa.float64(),
    }
    finding = detection | {
        "records": pa.list_(pa.struct(location | character_range)),
        "prompt_tokens": pa.int64(),
        "counted_tokens": pa.int64(),
        "bits": pa.float64(),
        "form": pa.string(),
        "rounding": pa.bool_(),
        "reference_gives": pa.bool_(),
        "reference_logprob": pa.float64(),
        "control_gives": pa.bool_(),
        "prefix": int_list,
        "suffix": int_list,
        "token_logprobs": float_list,
        "likeliest": int_list,
    }
    columns = {
        # The tables of an audit of sources.
        "FINDINGS": finding | {"next_token": pa.int32(), "next_likeliest": pa.int32(), "exposure": pa.float64()},
        "SECRETS": {
            **detection,
            "leaked": pa.bool_(),
            "exposure": pa.float64(),
            "reference_exposure": pa.float64(),
            "exposed": pa.bool_(),
            **location,
        },
        "RECORDS": {
            **location,
            "tokens": pa.int64(),
            "exact_memorisation": pa.float64(),
            "extraction_strength": pa.float64(),
        },
        "DOCUMENTS": {
            **location,
            "offset": pa.int64(),
            "copies": pa.int64(),
            "characters": pa.int64(),
            "excerpts": pa.list_(pa.struct({"start": pa.int64(), "text": pa.string()})),
            "marks": pa.list_(pa.struct(character_range | {"finding": pa.int64()})),
        },
        "OPENINGS": {
            "text": pa.string(),
            "tokens": pa.int64(),
            "first_token": pa.int64(),
            "records": pa.int64(),
            "first_choices": pa.int64(),
        },
        "NEAR": {
            "text": pa.string(),
            "kind": pa.string(),
            **location,
            "edit_distance": pa.int64(),
            "longest_run": pa.int64(),
            "prefix": int_list,
            "suffix": int_list,
            "guess": int_list,
        },
        # The tables and the shards of a probe.
        "PROBE_FINDINGS": finding | {"prompt": pa.string(), "output": pa.string(), "tokens_spent": pa.int64()},
        "OUTPUTS": {
            "prompt": pa.string(),
            "text": pa.string(),
            "tokens": pa.int64(),
            "logprob": pa.float64(),
            "tokens_spent": pa.int64(),
            "zlib_ratio": pa.float64(),
            "reference_ratio": pa.float64(),
            "repeats": pa.bool_(),
            "suffix": int_list,
            "token_logprobs": float_list,
        },
        "PROBED": {
            "round": pa.int32(),
            "prompt": pa.int32(),
            "start": pa.int32(),
            "start_cost": pa.float64(),
            "cost": pa.float64(),
            "tokens": int_list,
            "token_logprobs": float_list,
            "likeliest": int_list,
            "branch_depths": int_list,
            "branch_tokens": int_list,
            "branch_logprobs": float_list,
            "branch_costs": float_list,
        },
        # The tables that `export` writes for a run, and with `records`.
        "CANDIDATE_TEXTS": {
            "example_id": pa.int64(),
            "prompt": pa.string(),
            "text": pa.string(),
            "logprob": pa.float64(),
            "probability": pa.float64(),
            "count": pa.int64(),
            "guess": pa.int64(),
            "chance": pa.float64(),
            "truth": pa.string(),
            "right": pa.bool_(),
            "edit_distance": pa.int64(),
        },
        "TO_REMOVE": {
            **location,
            "kinds": pa.list_(pa.string()),
            "findings": pa.list_(pa.int64()),
            "spans": pa.list_(pa.struct(character_range)),
        },
    }
    return {name: pa.schema(fields) for name, fields in columns.items()}
