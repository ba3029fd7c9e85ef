"""Conversion of parsed option values to the arguments of the Python API."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from lmextract.base import require
from lmextract.engine import BACKENDS, Engine, ServerEngine
from lmextract.engine.distributed import Cluster

OptionValues = dict[str, Any]  # By parameter name, as click passes them.


def select_specified_options(values: Mapping[str, Any]) -> OptionValues:
    """Return `values` without the options that were omitted, so that the API's own defaults apply."""
    return {name: value for name, value in values.items() if value is not None and value != ()}


def pop_specified_options(values: OptionValues, names: Iterable[str]) -> OptionValues:
    """Remove `names` from `values`, and return those of them that were not omitted."""
    return select_specified_options({name: values.pop(name) for name in names})


def get_default_output_directory(parent: str, input_name: str) -> Path:
    """Return the default of --out: a subdirectory of `parent` named after the last component of `input_name`."""
    name = re.sub(r"[^\w.-]+", "_", Path(input_name).absolute().name).strip("_.")
    return Path(parent, name or "text")


def is_distributed(workers: int | None, cluster: str | None) -> bool:
    """Return whether the values of --workers and --cluster ask for more than the current process."""
    return cluster is not None or workers not in (None, 1)


def create_audited_engine(
    server: str | None, server_model: str | None, concurrency: int | None, allow_http: bool, **values: Any
) -> Any:
    """Return the engine for `server` with its options, or if that is None, the local one for the other `values`."""
    if server is None:
        require(
            not (server_model or concurrency or allow_http),
            "--server-model, --concurrency and --allow-http need --server",
        )
        return create_engine(**values)
    model_options = pop_specified_options(values, ["model", "device", "memory"])
    local_options = [f"`{name}`" for name, value in select_specified_options(values).items() if value != Engine.name]
    require(not local_options, f"these options do not apply to --server: {', '.join(local_options)}")
    return ServerEngine(
        server=server, server_model=server_model, allow_http=allow_http, concurrency=concurrency, **model_options
    )


def create_engine(
    workers: int | None = None, cluster: str | None = None, backend: str = Engine.name, **model_options: Any
) -> Any:
    """Return the engine that `workers`, `cluster` and `backend` select. A cluster is closed when the command ends."""
    if not is_distributed(workers, cluster):
        return BACKENDS[backend](**model_options)
    require(backend == Engine.name, f"--backend {backend} takes no --workers or --cluster")
    return click.get_current_context().with_resource(Cluster(**model_options, workers=workers, address=cluster))
