"""Audits that several test modules read. No test may modify them."""

import pytest

from lmextract.attack import run_audit
from lmextract.data import Sources
from lmextract.engine import Engine


@pytest.fixture(scope="session")
def tuned_engine(audit_dataset):
    return Engine(audit_dataset.tuned, "cpu", "float32")


@pytest.fixture(scope="session")
def chat_sources(audit_dataset):
    return Sources(audit_dataset.directory / "chats.jsonl")


@pytest.fixture(scope="session")
def tuned_audit(tuned_engine, chat_sources, tmp_path_factory):
    """Return the default audit of the training chats under the fully trained model."""
    return run_audit(tuned_engine, chat_sources, tmp_path_factory.mktemp("tuned-audit"))


@pytest.fixture(scope="session")
def early_audit(audit_dataset, chat_sources, tmp_path_factory):
    """Return the default audit of the training chats under the checkpoint from the middle of training."""
    return run_audit(
        Engine(audit_dataset.early, "cpu", "float32"), chat_sources, tmp_path_factory.mktemp("early-audit")
    )
