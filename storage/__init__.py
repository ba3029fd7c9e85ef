"""Result directories: their locks, versioned manifests, Parquet tables and resumable shards."""

from . import parquet, schemas
from .directory_lock import DirectoryLock, Settings, describe_differences, get_model_identity, lock_directory
from .manifest import get_library_versions, read_document, write_document, write_json
from .result_directory import REPORT_FILES, ResultDirectory
from .schemas import FORMAT_VERSIONS, compute_ranker_checksum, get_stored_fields
from .shards import list_shards, read_valid_shards, stream_to_shards, write_missing_shards
from .temporary_database import open_temporary_database
