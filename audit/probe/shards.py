"""The stored form of a probe's outputs, each with the branches that it opens."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from lmextract.storage import parquet, read_valid_shards, schemas

from .search_tree import Branches, Expansion, Hypothesis

# Subdirectories of `passes/`. Release 0.2.0 sized its rounds by the budget, so they can be replayed but not recomputed.
ROUNDS_DIRECTORY = "rounds"
LEGACY_ROUNDS_DIRECTORY = "outputs"


def serialize_expansions(round_index: int, expansions: list[Expansion]) -> Any:
    """Return a pyarrow table with one row for each of the `expansions` of the round `round_index`."""
    rows = [
        {
            "round": round_index,
            "prompt": start.prompt_index,
            "start": len(start.tokens),
            "start_cost": start.cost,
            "cost": output.cost,
            "tokens": output.tokens,
            "token_logprobs": output.token_logprobs,
            "likeliest": output.argmax_tokens,
            "branch_depths": branches.position,
            "branch_tokens": branches.token,
            "branch_logprobs": branches.logprob,
            "branch_costs": branches.cost,
        }
        for start, output, branches in expansions
    ]
    return parquet.build_table(rows, schemas.PROBED)


def read_expansions(path: Path) -> list[tuple[int, Expansion]]:
    """Read the shard at `path`, and return the round index and the expansion of each row."""
    with parquet.wrap_read_errors(path):
        table = parquet.read_table(path)
        columns = {name: table[name].to_numpy() for name in table.column_names}
        rows = [{name: column[index] for name, column in columns.items()} for index in range(len(table))]
        return [(int(row["round"]), _deserialize_expansion(row)) for row in rows]


def read_rounds(directory: Path) -> dict[int, list[Expansion]]:
    """Read all valid shards in `directory`, and return their expansions by round index."""
    rounds = defaultdict[int, list[Expansion]](list)
    for shard in read_valid_shards(directory, read_expansions):
        for round_index, expansion in shard:
            rounds[round_index].append(expansion)
    return dict(rounds)


def _deserialize_expansion(row: dict[str, Any]) -> Expansion:
    """Return the expansion that `serialize_expansions` stored in `row`."""
    output = Hypothesis(int(row["prompt"]), float(row["cost"]), row["tokens"], row["token_logprobs"], row["likeliest"])
    branches = Branches(row["branch_depths"], row["branch_tokens"], row["branch_logprobs"], row["branch_costs"])
    return Expansion(output.truncate(int(row["start"]), float(row["start_cost"])), output, branches)
