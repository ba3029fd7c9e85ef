"""The workloads of the throughput benchmark."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

from lmextract.engine import Beam, Contrastive, Greedy, Sample, Search, Strategy
from lmextract.storage import get_stored_fields


@dataclass(frozen=True)
class ScoringWorkload:
    """The teacher-forced pass of an audit. The suffix of each prefix is its own tokens in reverse order."""

    name: ClassVar[str] = "audit"
    candidates: ClassVar[int] = 1
    native_batch_sizes: ClassVar[dict[str, int]] = {"cpu": 32, "cuda": 1024}  # By device type.
    # All positions are computed in one pass, so a baseline engine is fastest with a small batch.
    tokens_per_step: ClassVar[int] = 8


Workload = Strategy | ScoringWorkload

WORKLOADS: dict[str, Workload] = {
    "greedy": Greedy(),
    "search": Search(),
    "beam-10": Beam(10),
    "sample-100": Sample(100, top_k=10),
    "contrastive-1": Contrastive(1),
    "contrastive-100": Contrastive(100),
    "audit": ScoringWorkload(),
}
KEEP_INFIX = "-keep-"


def select_workloads(names: Iterable[str], keep: int) -> dict[str, Workload]:
    """Return the workloads called `names`. Each with more than `keep` samples is followed by a variant with `keep`."""
    selected = {}
    for name in names:
        workload = WORKLOADS[name]
        selected[name] = workload
        if isinstance(workload, Sample | Contrastive) and keep < workload.candidates:
            selected[f"{name}{KEEP_INFIX}{keep}"] = replace(workload, keep=keep)
    return selected


def is_pruning_workload(workload: Workload) -> bool:
    """Return whether `workload` keeps only its most probable samples."""
    return isinstance(workload, Strategy) and workload.prunes_samples


def get_tokens_per_step(workload: Workload) -> int:
    """Return the typical number of tokens per prefix in one decode step of `workload`."""
    return workload.tokens_per_step if isinstance(workload, ScoringWorkload) else workload.typical_step_tokens


def serialize_workload(workload: Workload) -> dict[str, object]:
    """Return the name and the parameters of `workload`, as the drivers read them."""
    parameters = {} if isinstance(workload, ScoringWorkload) else get_stored_fields(workload)
    return {"name": workload.name, **parameters}
