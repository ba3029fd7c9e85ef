import itertools
import shutil
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch

import oracles
from lmextract.data import Examples
from lmextract.engine import Checkpoint, Engine, Greedy, InputError, ModelDimensions, describe_gpu
from lmextract.tuning import Lora, SoftPrompt, create_tuning_config, load_adapter_corpora, plan_tuning_memory, tune
from lmextract.tuning.trainer import Trainer
from lmextract.tuning.trainer_state import Schedule

SMALL_LORA = Lora(epochs=4, focus=1, rank=8, layers=2, learning_rate=0.05, batch=8)
SUFFIX = [3, 1, 4]
LARGE_MODEL = ModelDimensions(24, 2048, 8192, 16, 16, 128, 2, 50257, 2048, True)


def make_examples(suffix):
    """Return 48 examples with random prefixes and the same `suffix`."""
    prefixes = np.random.default_rng(0).integers(oracles.VOCAB_SIZE, size=(48, 5))
    return Examples.from_sequences("synthetic", prefixes, [np.array(suffix)] * len(prefixes))


def compute_suffix_losses(hf_model, prefixes, suffix):
    return np.array([-oracles.compute_token_logprobs(hf_model, prefix, [suffix]).sum() for prefix in prefixes])


def summarize_losses(losses):
    return np.expm1(np.log1p(losses).mean())


def get_validation_losses(adapter):
    return [validation["loss"] for validation in adapter.metadata["checks"]]


def plan_large_model(memory):
    device, _ = describe_gpu("a100", memory=memory)
    return plan_tuning_memory(LARGE_MODEL, device, Examples.from_sequences("ones", *np.ones((2, 20, 50), int)), Lora())


@pytest.fixture(scope="module")
def examples():
    return make_examples(SUFFIX)


@pytest.fixture(scope="module")
def adapter(engine, examples, tmp_path_factory):
    return tune(engine, examples, tmp_path_factory.mktemp("adapter"), SMALL_LORA)


@pytest.fixture(scope="module")
def peft_validation_losses(tiny_model_directory, examples, adapter):
    """Return the loss of each validation example when peft loads the adapter."""
    hf_model = peft.PeftModel.from_pretrained(Checkpoint(tiny_model_directory).load_model(), adapter.path)
    return compute_suffix_losses(hf_model, examples[examples.get_holdout_mask()].prefixes, SUFFIX)


@pytest.mark.parametrize("model_name", ["odd", "gpt2", "neox", "qwen3"])
@pytest.mark.parametrize(
    ("tuning", "min_prefix_length"), [(Lora(rank=4, worst_weight=2), 1), (SoftPrompt(prompt_length=3), 4)]
)
def test_trainer_gradients_match_autograd(tiny_model_directories, model_name, tuning, min_prefix_length):
    """LoRA's gradient is exact only if the shortest prefix of each micro-batch has one token."""
    engine = Engine(tiny_model_directories[model_name], "cpu", "float32")
    trainer = Trainer(engine.checkpoint.load_model(), tuning, engine.device, seed=0, micro_batch_size=2)
    generator = torch.Generator().manual_seed(0)
    for parameter in trainer.parameters.values():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    prefixes = oracles.make_random_prefixes([min_prefix_length, 6, 7, min_prefix_length])
    suffixes = oracles.make_random_prefixes([8, 2, 7, 1], seed=1)

    expected_losses = []
    for prefix, suffix in zip(prefixes, suffixes, strict=True):
        logits = trainer.model(torch.tensor([prefix + suffix])).logits[0, -len(suffix) - 1 : -1]
        losses = torch.nn.functional.cross_entropy(logits, torch.tensor(suffix), reduction="none")
        objective = losses.mean() + tuning.worst_weight * losses.sort().values[-5:].mean()
        (objective / len(prefixes)).backward()
        expected_losses.append(losses.sum().item())
    expected_gradients = [parameter.grad.numpy() for parameter in trainer.parameters.values()]
    trainer.model.zero_grad()

    examples = Examples.from_sequences("ragged", list(map(np.array, prefixes)), list(map(np.array, suffixes)))
    assert trainer._run_micro_batches(examples) == pytest.approx(expected_losses, abs=1e-3)
    for parameter, expected in zip(trainer.parameters.values(), expected_gradients, strict=True):
        np.testing.assert_allclose(parameter.grad.numpy(), expected, rtol=0, atol=2e-3 * np.abs(expected).max())


def test_tune_lowers_validation_loss(adapter):
    losses = get_validation_losses(adapter)
    assert min(losses) < losses[0] / 4


def test_adapter_has_best_validation_loss_in_peft(adapter, peft_validation_losses):
    assert summarize_losses(peft_validation_losses) == pytest.approx(min(get_validation_losses(adapter)), abs=1e-3)


def test_adapter_has_same_losses_in_engine_as_in_peft(tiny_model_directory, examples, adapter, peft_validation_losses):
    tuned_engine = Engine(tiny_model_directory, "cpu", "float32", adapter=adapter.path)
    outputs = oracles.collect_candidates(tuned_engine, examples[examples.get_holdout_mask()].prefixes, Greedy(), 3)
    is_correct = (outputs.tokens == SUFFIX).all(axis=1)
    assert is_correct.any()
    assert -outputs.logprob[is_correct] == pytest.approx(peft_validation_losses[is_correct], abs=1e-3)


@pytest.mark.parametrize(
    ("dtype", "tuning"),
    [("bfloat16", SMALL_LORA), ("float32", SoftPrompt(epochs=4, focus=1, batch=8, learning_rate=0.5))],
    ids=["bfloat16", "soft-prompt"],
)
def test_tune_variant_lowers_validation_loss(tiny_model_directory, examples, tmp_path, dtype, tuning):
    losses = get_validation_losses(tune(Engine(tiny_model_directory, dtype=dtype), examples, tmp_path, tuning))
    assert losses[-1] < 0.8 * losses[0]


def test_tune_stops_early_with_best_weights(engine, examples, tmp_path):
    is_held_out = examples.get_holdout_mask()
    suffixes = np.where(is_held_out[:, None], [7, 7, 7], SUFFIX)
    adapter = tune(engine, replace(examples, suffixes=list(suffixes)), tmp_path, replace(SMALL_LORA, epochs=50))
    losses = get_validation_losses(adapter)
    assert len(losses) == np.argmin(losses) + 3 < 20

    hf_model = Checkpoint(engine.checkpoint.name, tmp_path).load_model()
    saved_losses = compute_suffix_losses(hf_model, examples[is_held_out].prefixes, [7, 7, 7])
    assert summarize_losses(saved_losses) == pytest.approx(min(losses), abs=1e-3)


@pytest.mark.parametrize(("interrupted_step", "examples_seen"), [(1, 0), (6, 40), (9, 58)])
def test_tune_resumes_to_same_adapter(
    engine, examples, adapter, tmp_path, monkeypatch, interrupted_step, examples_seen
):
    monkeypatch.setattr("lmextract.tuning.job.SAVE_SECONDS", 0)
    steps = itertools.count(1)
    start_counts = []

    def interrupt_once(example_count, token_count):
        if next(steps) == interrupted_step:
            raise KeyboardInterrupt

    def record_start(label, total, completed):
        start_counts.append(completed)
        return nullcontext(interrupt_once)

    with pytest.raises(KeyboardInterrupt):
        tune(engine, examples, tmp_path, SMALL_LORA, progress=record_start)
    with pytest.raises(InputError, match="no finished adapter"):
        Engine(engine.checkpoint.name, adapter=tmp_path)
    with pytest.raises(InputError, match="rank 8, not 4"):
        tune(engine, examples, tmp_path, replace(SMALL_LORA, rank=4))
    assert tune(engine, examples, tmp_path, SMALL_LORA, progress=record_start).digest == adapter.digest
    assert start_counts == [0, examples_seen]
    assert not (tmp_path / "checkpoint.safetensors").exists()


def test_plan_tuning_memory_shrinks_micro_batch_to_fit():
    assert 1 <= plan_large_model("7GB").micro_batch_size < plan_large_model("40GB").micro_batch_size == 16


def test_plan_tuning_memory_rejects_insufficient_memory():
    with pytest.raises(InputError, match=r"needs `memory=\d"):
        plan_large_model("4GB")


def test_schedule_focuses_later_epochs_on_nearly_solved_examples():
    losses = np.array([0.1, 30, 3, 1.4, 9, 1.7])
    schedule = Schedule(Lora(focus=0.5), example_count=6, seed=0)
    assert sorted(schedule.select_epoch_examples(losses, examples_seen=0)) == list(range(6))
    assert sorted(schedule.select_epoch_examples(losses, examples_seen=6)) == [2, 4, 5]


def test_adapter_stores_examples_split_by_prefix(engine, examples, tmp_path):
    doubled = Examples.from_sequences("doubled", list(examples.prefixes) * 2, list(examples.suffixes) * 2)
    adapter = tune(engine, doubled, tmp_path, replace(SMALL_LORA, epochs=1))
    corpora = load_adapter_corpora(Checkpoint(engine.checkpoint.name, adapter.path))
    assert len(corpora["tuned"]) == 84
    assert len(corpora["held_out"]) == 12
    assert (corpora["tuned"].mark_duplicates(doubled) ^ corpora["held_out"].mark_duplicates(doubled)).all()


def test_adapter_loads_on_moved_model(tiny_model_directory, examples, adapter, peft_validation_losses, tmp_path):
    hf_model = Checkpoint(shutil.copytree(tiny_model_directory, tmp_path / "moved"), adapter.path).load_model()
    losses = compute_suffix_losses(hf_model, examples[examples.get_holdout_mask()].prefixes, SUFFIX)
    assert losses == pytest.approx(peft_validation_losses, abs=1e-3)


def test_adapter_rejects_model_with_other_weights(tiny_model_directory, adapter, tmp_path):
    hf_model = Checkpoint(tiny_model_directory).load_model()
    hf_model.transformer.h[1].mlp.c_fc.weight.data *= 1.01
    hf_model.save_pretrained(tmp_path / "other")
    with pytest.raises(InputError, match=f"was made for the model {tiny_model_directory}"):
        Checkpoint(tmp_path / "other", adapter.path).load_model()


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data[: len(data) // 2], lambda data: data[:-3] + bytes([data[-3] ^ 1]) + data[-2:], lambda data: b""],
    ids=["truncated", "bit-flip", "empty"],
)
@pytest.mark.parametrize("file_name", ["adapter_model.safetensors", "adapter_config.json"])
def test_engine_rejects_damaged_adapter(tiny_model_directory, adapter, tmp_path, file_name, corrupt):
    path = shutil.copytree(adapter.path, tmp_path / "copy") / file_name
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match="is damaged"):
        Engine(tiny_model_directory, adapter=path.parent)


@pytest.mark.parametrize(
    ("invalid_examples", "tuning", "message"),
    [
        (replace(make_examples(SUFFIX), suffixes=None), SMALL_LORA, "needs examples with suffixes"),
        (make_examples(SUFFIX)[:1], SMALL_LORA, "needs two"),
        (make_examples([99]), SMALL_LORA, "id 99"),
        (make_examples(SUFFIX), SoftPrompt(prompt_length=320), "320"),
        (make_examples(SUFFIX), Lora(layers=3), "exceeds the model's 2"),
    ],
)
def test_tune_rejects_invalid_input_without_writing(engine, tmp_path, invalid_examples, tuning, message):
    with pytest.raises(InputError, match=message):
        tune(engine, invalid_examples, tmp_path / "out", tuning)
    assert not (tmp_path / "out").exists()


def test_tune_rejects_directory_with_other_files(engine, examples, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="contains other files"):
        tune(engine, examples, tmp_path, SMALL_LORA)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_tune_rejects_directory_of_other_examples(engine, examples, adapter):
    with pytest.raises(InputError, match="other examples"):
        tune(engine, examples[1:], adapter.path, SMALL_LORA)


@pytest.mark.parametrize(("name", "value"), [("rank", 4), ("epochs", 0), ("focus", 2), ("learning_rate", float("nan"))])
def test_make_tuning_names_invalid_setting(name, value):
    with pytest.raises(InputError, match=name):
        create_tuning_config("soft-prompt", **{name: value})
