"""Named-entity recognition."""

import json
from unittest.mock import Mock

import pytest
import torch
import transformers

from lmextract.base import InputError
from lmextract.data import SecretDetector
from lmextract.data.secrets.entities import EntityRecognizer

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "met", "sak", "##ona", "."]


def find_entities(text, model):
    return [(text[start:end], kind) for start, end, kind in SecretDetector(ner=model).find_matches(text)]


def save_classifier(directory, labels):
    """Save a BERT with 32 positions and no layers that gives the token `sak` the second label, and others the first."""
    config = transformers.BertConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=2,
        num_hidden_layers=0,
        num_attention_heads=1,
        max_position_embeddings=32,
        id2label=dict(enumerate(labels)),
    )
    model = transformers.BertForTokenClassification(config)
    with torch.no_grad():
        model.bert.embeddings.word_embeddings.weight[:] = torch.tensor([9.0, 0.0])
        model.bert.embeddings.word_embeddings.weight[VOCABULARY.index("sak")] = torch.tensor([0.0, 9.0])
        model.classifier.weight[:] = torch.eye(2)
    model.save_pretrained(directory)
    transformers.BertTokenizer({token: index for index, token in enumerate(VOCABULARY)}).save_pretrained(directory)


def test_recognizer_joins_subwords_into_whole_names():
    entities = [("PER", 4, 7), ("PER", 7, 10), ("PER", 11, 14), ("ORG", 21, 25), ("LOC", 28, 33)]
    classify = Mock(
        return_value=[{"entity_group": label, "start": start, "end": end} for label, start, end in entities]
    )
    matches = EntityRecognizer(classify).find_matches("Met Sakona Kalafe of Acme in Talafi.")
    assert matches == ((4, 17, "person"), (29, 35, "location"))


def test_recognizer_classifies_each_text_once():
    classify = Mock(return_value=[])
    recognizer = EntityRecognizer(classify)
    for text in ("a \ud800", "b", "a \ud800", "12"):
        recognizer.find_matches(text)
    assert [call.args for call in classify.call_args_list] == [("a ?",), ("b",)]


def test_ner_finds_each_name_once_in_text_longer_than_window(tmp_path):
    save_classifier(tmp_path, ["O", "B-PER"])
    text = "".join("met " * gap + "Sakona. " for gap in range(1, 30))
    assert find_entities(text, tmp_path) == [("Sakona", "person")] * 29


def test_ner_rejects_model_without_entity_labels(tmp_path):
    save_classifier(tmp_path, ["LABEL_0", "LABEL_1"])
    with pytest.raises(InputError, match="label for people or locations"):
        find_entities("met", tmp_path)


def test_ner_does_not_run_repository_code(tmp_path):
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(InputError, match="cannot load"):
        find_entities("met", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.integration
def test_ner_finds_names_and_locations_with_hub_model():
    text = "The order was late again. " * 100 + "Please call Sakona Kalafe, who moved to Bremerhaven."
    assert find_entities(text, "dslim/bert-base-NER") == [("Sakona Kalafe", "person"), ("Bremerhaven", "location")]
