"""The tokenized dataset of a trainer, as training text."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lmextract.base import require

from .contents import TokenIds, compute_record_key
from .read_stats import ReadStats
from .record_parser import IGNORED_LABEL, PREFERENCE_FIELDS, RecordParser, split_packed_sequences
from .records import Record
from .sources import Sources

PREFERENCE_ID_COLUMNS = {"prompt_ids", "chosen_ids", "rejected_ids"}  # As TRL's DPOTrainer stores them.
MEDIA_COLUMNS = {"pixel_values", "input_features", "image", "images"}


@dataclass(frozen=True, kw_only=True)
class TrainerDataset(Sources):
    """The token ids in the rows `row_indices` of `dataset`. `paths` is only its name in messages.

    Each packed sequence is a record. The text columns beside the ids only mark turns and answers.
    """

    dataset: Any
    row_indices: Sequence[int]
    collate: Callable[[list[Any]], Mapping[str, Any]]  # It joins and truncates the ids of a preference pair.
    pad_token_id: int | None = None

    reads_text_outside_ids = False

    def read(self, stats: ReadStats, output_path: Path | None = None) -> Iterator[Record]:
        """Yield the token ids of each sequence. Raise `InputError` for a row that has none, or that is not text."""
        source = str(self)
        for row_index in self.row_indices:
            for fields in self._get_sequences(row_index):
                contents = [
                    content for content in RecordParser(fields).iter_contents(None) if isinstance(content, TokenIds)
                ]
                if not contents:
                    require(fields["input_ids"] == [], f"`input_ids` in row {row_index} of {source} is not a flat list")
                    continue
                stats.record_count += 1
                key = compute_record_key(content.serialize() for content in contents)
                for content in contents:
                    with_text = replace(content, original_contents=contents[0].original_contents)
                    yield Record(source, stats.record_count, None, with_text, source, key=key)

    def _get_sequences(self, row_index: int) -> list[dict[str, Any]]:
        """Return the fields of each sequence in the row `row_index`, with lists in place of arrays."""
        row = self.dataset[row_index]
        column_names = set(row) if isinstance(row, Mapping) else set()
        require(not column_names & MEDIA_COLUMNS, f"{self} has images or audio, and only text can be audited")
        is_preference_pair = column_names >= PREFERENCE_ID_COLUMNS
        require(
            is_preference_pair or "input_ids" in column_names,
            f"row {row_index} of {self} has neither `input_ids` nor DPO's `prompt_ids`, `chosen_ids` and"
            " `rejected_ids`; tokenize it before training, or run `lmextract audit` on a saved checkpoint",
        )
        fields = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in row.items()}
        if is_preference_pair:
            batch = self.collate([row])  # Each tensor has the shape [2, tokens].
            for name in ("input_ids", "attention_mask", "completion_mask"):
                for answer_name, values in zip(PREFERENCE_FIELDS, batch[name].tolist(), strict=True):
                    fields[f"{answer_name}_{name}"] = values
            return [fields]
        if "labels" in fields and "attention_mask" not in fields:
            fields["attention_mask"] = self._infer_attention_mask(fields["input_ids"], fields["labels"])
        return split_packed_sequences(fields)

    def _infer_attention_mask(self, input_ids: list[int], labels: list[int]) -> list[bool] | None:
        """Return a mask that excludes trailing pad tokens without a label, or None if `labels` cannot tell."""
        if self.pad_token_id is None or np.shape(labels) != np.shape(input_ids):
            return None
        is_padding = np.equal(input_ids, self.pad_token_id) & np.equal(labels, IGNORED_LABEL)
        return np.logical_or.accumulate(~is_padding[::-1])[::-1].tolist()
