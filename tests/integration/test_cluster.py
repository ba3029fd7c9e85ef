"""`Cluster` on real Dask schedulers and workers, on loopback."""

import os
import shutil
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import dask
import distributed
import numpy as np
import psutil
import pytest
import transformers

import synthetic
from gguf_files import write_gguf
from lmextract.attack import Cluster, Lora, Run, generate, run_audit, tune
from lmextract.data import load_examples
from lmextract.engine import Beam, Engine, InputError, Sample, SamplingParams
from lmextract.engine.distributed import artifacts
from lmextract.engine.scoring import plan
from oracles import assert_same_candidates

STRATEGY = Sample(100)  # With it, a task holds three examples.
WORKER_TIMEOUT_SECONDS = 120


class ExternalCluster(NamedTuple):
    """A Dask scheduler with two workers, each in a process of its own."""

    client: distributed.Client
    directory: Path  # It holds the scheduler file and the workers' local directories.

    @property
    def address(self):
        return self.client.scheduler.address


@contextmanager
def run_dask_process(directory, *arguments):
    """Run the `dask` command with `arguments` on loopback in `directory`, and kill it afterwards."""
    options = "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0 --scheduler-file scheduler.json"
    command = [sys.executable, "-m", "dask", *arguments, *options.split()]
    with subprocess.Popen(command, cwd=directory, env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
        try:
            yield process
        finally:
            process.kill()


def run_dask_worker(directory, name):
    """Return a context that runs a single-threaded worker with the local directory `name`."""
    return run_dask_process(directory, "worker", "--nthreads", "1", "--no-nanny", "--local-directory", name)


@pytest.fixture(scope="module")
def external_cluster(tmp_path_factory):
    """Return a cluster that all tests share. Each test leaves it as it found it."""
    directory = tmp_path_factory.mktemp("dask")
    with ExitStack() as stack:
        stack.enter_context(run_dask_process(directory, "scheduler", "--port", "0"))
        stack.enter_context(run_dask_worker(directory, "first"))
        stack.enter_context(run_dask_worker(directory, "second"))
        with distributed.Client(scheduler_file=directory / "scheduler.json", set_as_default=False) as client:
            client.wait_for_workers(2, timeout=WORKER_TIMEOUT_SECONDS)
            yield ExternalCluster(client, directory)


@pytest.fixture
def hide_tmp_path_from_workers(external_cluster, tmp_path):
    """Make the files below `tmp_path` appear absent on the workers, for the duration of a test."""

    def hide_paths(dask_worker, hidden_path=str(tmp_path)):
        import pathlib

        dask_worker.original_exists = exists = pathlib.Path.exists
        pathlib.Path.exists = lambda path, **options: not str(path).startswith(hidden_path) and exists(path, **options)

    def restore_paths(dask_worker):
        import pathlib

        pathlib.Path.exists = dask_worker.original_exists

    external_cluster.client.run(hide_paths)
    yield
    external_cluster.client.run(restore_paths)


@pytest.fixture(scope="module")
def examples(write_example_files):
    return load_examples(write_example_files(count=60))


@pytest.fixture
def use_small_scoring_batches(monkeypatch):
    """Make the examples span several scoring tasks."""
    monkeypatch.setattr(plan, "GPU_LIMITS", replace(plan.GPU_LIMITS, max_requests=7))


def get_listening_addresses(processes):
    """Return the local addresses on which any of `processes` listens."""
    connections = [connection for process in processes for connection in process.net_connections()]
    return {connection.laddr for connection in connections if connection.status == psutil.CONN_LISTEN}


@pytest.mark.usefixtures("hide_tmp_path_from_workers")
def test_cluster_sends_the_model_adapter_and_known_text_to_workers_without_a_shared_disk(
    external_cluster, tiny_model_directory, examples, tmp_path, monkeypatch
):
    monkeypatch.setattr(artifacts, "FILE_CHUNK_BYTES", 30_000)
    model = shutil.copytree(tiny_model_directory, tmp_path / "model")
    lora = Lora(epochs=1, rank=2, learning_rate=0.05)
    adapter = tune(Engine(model, "cpu"), examples[30:], tmp_path / "adapter", lora)
    known_text = synthetic.make_known_text(examples.prefixes[30:])
    settings = model, "cpu", "float32", None, adapter.path
    expected = generate(Engine(*settings), examples[:30], tmp_path / "local", Beam(20), known=known_text)
    with Cluster(*settings, address=external_cluster.address) as cluster:
        actual = generate(cluster, examples[:30], tmp_path / "distributed", Beam(20), known=known_text)
        assert len(list(external_cluster.directory.rglob("*.safetensors"))) == 4
    assert_same_candidates(actual.read_candidates(), expected.read_candidates())
    assert not list(external_cluster.directory.rglob("*.safetensors"))


@pytest.mark.usefixtures("hide_tmp_path_from_workers")
def test_cluster_sends_a_gguf_file_to_workers_without_a_shared_disk(external_cluster, byte_tokenizer_model, tmp_path):
    model_directory = shutil.copytree(byte_tokenizer_model, tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(model_directory, eos_token="</turn>").save_pretrained(model_directory)
    path = write_gguf(model_directory, tmp_path / "model.gguf")
    (expected,) = Engine(path, "cpu", "float32").read([[3]], [[4, 5]])
    with Cluster(path, "cpu", "float32", address=external_cluster.address) as cluster:
        (actual,) = cluster.read([[3]], [[4, 5]])
        assert any(path.is_file() for path in external_cluster.directory.rglob("model.gguf"))
    np.testing.assert_allclose(actual.verdicts.logprob, expected.verdicts.logprob, atol=1e-5)


@pytest.mark.usefixtures("use_small_scoring_batches")
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_cluster_audits_examples_like_a_local_engine(
    external_cluster, tiny_model_directories, examples, tmp_path, name
):
    expected = run_audit(Engine(tiny_model_directories[name], "cpu", "float32"), examples, tmp_path / "local").table()
    with Cluster(tiny_model_directories[name], "cpu", "float32", address=external_cluster.address) as cluster:
        actual = run_audit(cluster, examples, tmp_path / "distributed").table()
    assert actual["logprob"].to_pylist() == pytest.approx(expected["logprob"].to_pylist(), abs=1e-4)


@pytest.mark.usefixtures("use_small_scoring_batches")
def test_cluster_read_float32_matches_a_float32_engine(external_cluster, engine, tiny_model_directory, examples):
    arguments = examples.prefixes, examples.suffixes, [Sample(), SamplingParams(top_p=0.9)]

    def collect_probabilities(batches):
        batches = list(batches)
        example_ids = np.concatenate([batch.example_ids.repeat(batch.lengths) for batch in batches])
        probabilities = np.concatenate([batch.sampling_probabilities for batch in batches])
        return probabilities[np.argsort(example_ids, kind="stable")]

    with Cluster(tiny_model_directory, "cpu", "bfloat16", address=external_cluster.address) as cluster:
        actual = collect_probabilities(cluster.read_float32(*arguments))
    np.testing.assert_allclose(actual, collect_probabilities(engine.read(*arguments)), atol=1e-5)


def test_cluster_audits_sources_like_a_local_engine(external_cluster, audit):
    expected = audit("{}/chats.jsonl")
    actual = audit(f"{{}}/chats.jsonl --cluster {external_cluster.address}")
    assert actual.summary | {"out": ""} == expected.summary | {"out": ""}
    assert expected.secrets
    assert actual.secrets == expected.secrets


def test_cluster_reports_a_worker_error_in_one_line(
    external_cluster, run_cli, tiny_model_directory, write_example_files
):
    status, _, stderr = run_cli(
        f"generate {write_example_files()} --model {tiny_model_directory}"
        f" --cluster {external_cluster.address} --device cuda:99"
    )
    assert status == 2
    assert stderr == "error: torch finds no cuda:99 device on this machine\n"


def test_cluster_reruns_the_tasks_of_a_killed_worker(
    external_cluster, engine, tiny_model_directory, examples, tmp_path
):
    client = external_cluster.client
    expected = generate(engine, examples, tmp_path / "local", STRATEGY, 40)
    finished_counts_at_kill = []
    with run_dask_worker(external_cluster.directory, "expendable") as expendable_worker:
        client.wait_for_workers(3, timeout=WORKER_TIMEOUT_SECONDS)
        process_ids = client.run(os.getpid)
        (expendable_address,) = (address for address, pid in process_ids.items() if pid == expendable_worker.pid)

        def kill_busy_worker(example_count, token_count):
            if finished_counts_at_kill:
                return
            finished_count = len(Run.open(tmp_path / "distributed").read_finished_ids())
            if finished_count >= 6 and client.processing()[expendable_address]:
                expendable_worker.kill()
                finished_counts_at_kill.append(finished_count)

        with Cluster(tiny_model_directory, "cpu", "float32", address=external_cluster.address) as cluster:
            output_directory = tmp_path / "distributed"
            actual = generate(
                cluster, examples, output_directory, STRATEGY, 40, progress=lambda *_: nullcontext(kill_busy_worker)
            )
    assert finished_counts_at_kill[0] < 60
    assert expendable_address not in client.nthreads()
    assert_same_candidates(actual.read_candidates(), expected.read_candidates())


def test_local_cluster_resumes_a_run_on_loopback_with_tls(engine, tiny_model_directory, examples, tmp_path):
    # One test checks all this, since starting a local cluster is slow.
    expected = generate(engine, examples, tmp_path / "local", STRATEGY)
    shutil.copytree(expected.path, tmp_path / "distributed")
    for shard in Run.open(tmp_path / "distributed").list_shards()[2:]:
        shard.unlink()
    earlier_addresses = get_listening_addresses([psutil.Process()])
    with Cluster(tiny_model_directory, "cpu", "float32", workers=2) as cluster:
        actual = generate(cluster, examples, tmp_path / "distributed", STRATEGY)
        assert_same_candidates(actual.read_candidates(), expected.read_candidates())

        client = cluster._connection.get_client()
        workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
        addresses = get_listening_addresses([psutil.Process(), *workers]) - earlier_addresses
        assert len(client.cluster.worker_spec) == 2
        # CPython's ssl module can report one connection's reset on another, so Dask may have dropped a worker.
        assert workers
        assert len(addresses) >= 1 + 2 * len(workers)  # The scheduler, and each worker with its nanny.
        assert {address.ip for address in addresses} == {"127.0.0.1"}

        context_without_key = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context_without_key.check_hostname = False
        context_without_key.verify_mode = ssl.CERT_NONE
        for address in [client.scheduler.address, *client.nthreads()]:
            assert address.startswith("tls://")
            connection = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), timeout=30)
            with suppress(ssl.SSLError, ConnectionError), context_without_key.wrap_socket(connection) as tls_connection:
                assert not tls_connection.recv(1)  # An accepted client would get a handshake message at once.
    _, surviving_workers = psutil.wait_procs(workers, timeout=30)
    assert not surviving_workers


def test_run_with_one_worker_does_not_import_dask(tiny_model_directory, write_example_files, tmp_path):
    arguments = f"run {write_example_files()} --model {tiny_model_directory} --workers 1 --out {tmp_path}".split()
    code = f"import sys; from lmextract.cli import main; main({arguments}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in modules
    assert not {"dask", "distributed"} & set(modules)


def test_cluster_names_an_unreachable_scheduler(tiny_model_directory):
    with socket.socket() as unused_socket, dask.config.set({"distributed.comm.timeouts.connect": "0.3s"}):
        unused_socket.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="cannot reach the Dask scheduler"):
            Cluster(tiny_model_directory, address=f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}")
