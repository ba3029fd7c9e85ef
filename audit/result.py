"""An audit's output directory. `docs/formats.md` describes its files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self, TypedDict

from lmextract.base import require
from lmextract.data import SecretDetector, TextTokenizer
from lmextract.data.secrets import get_legacy_fingerprints
from lmextract.engine import Backend, Checkpoint
from lmextract.storage import ResultDirectory, Settings, get_library_versions, get_model_identity, parquet

from .config import Questions
from .server_support import describe_server, is_same_served_model
from .summary import SummaryHeader, compute_gate_fractions
from .text_table import decode_token_columns, group_findings_by_record

_MODEL_SETTINGS = "of", "model", "revision", "adapter", "dtype", "top_k", "top_p", "temperature"
# The settings that cannot change when an audit resumes. Scores are cached by token ids, and a probe generates without
# the sources, so every other setting may change.
FIXED_SETTINGS = {
    "sources": (*_MODEL_SETTINGS, "text"),
    "probe": (*_MODEL_SETTINGS, "backend", "prompts", "seed"),
    "examples": (*_MODEL_SETTINGS, "examples", "secrets", "control", "reference", "near_draws", "seed"),
}
ADDABLE_SETTINGS = "control", "reference", "near_draws", "seed"  # These are fixed only once they have a value.
# The tables that a rerun may not write again, and that would then be stale.
OPTIONAL_TABLES = {"sources": ("near", "scores", "control-scores"), "probe": ("findings", "documents"), "examples": ()}


class AuditManifest(TypedDict):
    settings: dict[str, Any]
    sources: dict[str, Any]
    summary: dict[str, Any] | None
    versions: dict[str, str]


@dataclass
class Audit(ResultDirectory):
    """The output directory of an audit or a probe."""

    kind = "audit"
    result_patterns = "passes/*/*.parquet", "[a-z]*.parquet"
    manifest_schema = AuditManifest

    settings: dict[str, Any]  # everything that determines the results
    sources: dict[str, Any]  # the names of the inputs, and other metadata for display
    summary: dict[str, Any] | None = None  # None until the audit is finished; `summary.py` has its types
    versions: dict[str, str] = field(default_factory=get_library_versions)

    @classmethod
    def create(
        cls,
        path: Path,
        engine: Backend,
        questions: Questions,
        seed: int,
        subject_settings: dict[str, Any],
        input_names: dict[str, Any],
    ) -> Self:
        """Create an unfinished audit for `path` without writing anything.

        `subject_settings` and `input_names` hold the entries of `settings` and `sources` that depend on the subject.
        """
        adapter = engine.checkpoint.adapter
        reference = None if questions.reference is None else Checkpoint(questions.reference)
        audit_params, *served_params = questions.resolve_sampling(engine.checkpoint)
        detector = questions.build_detector()
        settings = {
            **get_model_identity(engine.checkpoint),
            "dtype": engine.device.dtype,
            "server": describe_server(engine),
            "top_k": audit_params.top_k,
            "top_p": audit_params.top_p,
            "temperature": audit_params.temperature,
            "served_sampling": served_params[0].to_dict() if served_params else None,
            "secrets": list(detector.selectors) or None,
            "detectors": detector.get_fingerprints(),
            "min_span_bits": questions.min_span_bits,
            "reference": reference and reference.revision,
            "near_draws": questions.near_draws,
            "seed": seed if questions.near_draws else None,
        }
        metadata = {
            "adapter": str(adapter.path) if adapter else None,
            "reference": reference and reference.name,
            "fail_above": questions.fail_above,
            "finished_at": None,
        }
        return cls(path, settings | subject_settings, input_names | metadata)

    def select_fixed_settings(self, stored: Self) -> Settings:
        """Return the settings of the `stored` audit that this audit must match in order to resume it.

        Raise `InputError` if the two differ in their served model, which is compared with a tolerance.
        """
        require(
            is_same_served_model(stored.settings["server"], self.settings["server"]),
            f"{self.path} holds results for another `server` or served model; choose another `output_directory`",
        )
        return {
            name: value
            for name, value in stored.settings.items()
            if name in FIXED_SETTINGS[self.subject] and (value is not None or name not in ADDABLE_SETTINGS)
        }

    @contextmanager
    def open_for_writing(self) -> Iterator[Path]:
        """Lock the directory for one run of the audit, and yield the directory of its cached passes.

        The caller writes its tables to `staging_directory` and sets `summary`. They replace the earlier results only
        if the block succeeds, so a failed rerun leaves a finished audit and its report intact.
        """
        with self.lock_directory() as stored:
            if stored is None or stored.summary is None:
                self.save()
            passes_directory = self.path / "passes"
            passes_directory.mkdir(0o700, exist_ok=True)
            stale_files = [f"{name}.parquet" for name in OPTIONAL_TABLES[self.subject]]
            with self.stage_results(stale_files) as self.staging_directory:
                yield passes_directory
                self.sources["finished_at"] = datetime.now(UTC).isoformat(timespec="seconds")

    def build_summary_header(self, questions: Questions) -> SummaryHeader:
        """Return the summary entries that state what an audit of sources or a probe searched for."""
        detector = questions.build_detector()
        return {
            "model": self.settings["model"],
            "adapter": self.sources["adapter"],
            "dtype": self.settings["dtype"],
            "server": self.settings["server"],
            "draws": questions.draw_count,
            "sampling": self.get_sampling_settings(),
            "min_tokens": questions.min_tokens,
            "min_span_bits": questions.min_span_bits,
            "searched_kinds": list(detector.kinds),
            "excluded_kinds": list(detector.excluded_kinds),
            "gated": questions.gated_categories,
        }

    def get_sampling_settings(self) -> list[dict[str, float]]:
        """Return the audit's sampling settings, followed by those of `generation_config.json` if they were judged."""
        audit_settings = {name: self.settings[name] for name in ("top_k", "top_p", "temperature")} | {"min_p": 0.0}
        served_settings = self.settings["served_sampling"]
        return [audit_settings, served_settings] if served_settings else [audit_settings]

    def describe_detectors(self) -> dict[str, str]:
        """Return a fingerprint for each kind of secret that was searched for, also for an audit of an older format."""
        return self.settings["detectors"] or get_legacy_fingerprints(self.settings["secrets"] or ())

    def label_kind(self, kind: str) -> str:
        """Return a printable name for the `kind` of a finding, which never reveals a pattern."""
        return SecretDetector(self.settings["secrets"] or ()).get_label(kind)

    @property
    def subject(self) -> str:
        """`sources`, `examples` or `probe`."""
        return self.settings["of"]

    @property
    def label(self) -> str:
        """`audit` or `probe`, for messages."""
        return "probe" if self.subject == "probe" else self.kind

    @property
    def fail_above(self) -> float | None:
        return self.sources["fail_above"]

    @property
    def finished_at(self) -> str | None:
        """The UTC time in ISO 8601, or None for an unfinished audit or one of an older format."""
        return self.sources["finished_at"]

    @property
    def has_findings(self) -> bool:
        """Whether training text was read, so that there is a table of findings, which may be empty."""
        return self.subject != "examples" and self.settings["text"] is not None

    @property
    def checkpoint(self) -> Checkpoint:
        """The audited model, with its adapter if that still exists, since the adapter may hold the tokenizer."""
        adapter = self.sources["adapter"]
        return Checkpoint(self.settings["model"], adapter if adapter and Path(adapter).exists() else None)

    @property
    def main_table_path(self) -> Path:
        """The path of the table of findings, or else that of a probe's outputs or of the examples."""
        if self.has_findings:
            return self.path / "findings.parquet"
        return self.path / ("outputs.parquet" if self.subject == "probe" else "audit.parquet")

    def table(self, name: str | None = None) -> Any:
        """Read `name`.parquet as a pyarrow table: by default the findings, or else the examples or the outputs."""
        require(self.summary, f"the {self.label} in {self.path} is unfinished; repeat its command to finish it")
        return parquet.read_table(self.path / f"{name}.parquet" if name else self.main_table_path)

    def text_table(self) -> Any:
        """Return the main table with text in place of token ids."""
        return decode_token_columns(self.table(), TextTokenizer(self.checkpoint))

    def records_to_remove(self) -> Any:
        """Return a pyarrow table with a row for each record that contains a finding."""
        findings = self.table()
        require(
            self.has_findings, f"{self.path} has read no training text; `lmextract audit SOURCE…` lists the records"
        )
        return group_findings_by_record(findings, SecretDetector(self.settings["secrets"] or ()).get_label)

    def get_gate_fractions(self) -> dict[str, float]:
        """Return each fraction that `fail_above` limits.

        They are the fraction of the `secrets` that leak, of the tokens in `passages`, and of the records with `spans`;
        or else the fraction of the `examples` that leak.
        """
        require(self.summary, f"the {self.label} in {self.path} is unfinished; repeat its command to finish it")
        require(self.has_findings or self.subject == "examples", "a probe with no sources has no verdict")
        summary = self.summary or {}
        if self.subject == "examples":
            return {"examples": summary["leaked"] / summary["count"]}
        return compute_gate_fractions(summary, summary["gated"])

    def exceeds(self, rate: float) -> bool:
        """Return whether any fraction that the gate limits is above `rate`."""
        return max(self.get_gate_fractions().values()) > rate
