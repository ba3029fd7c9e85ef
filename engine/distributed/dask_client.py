"""The connection to Dask, which does the scheduling and the retries."""

import logging
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any

import dask
from distributed import Client, KilledWorker, LocalCluster, WorkerPlugin, as_completed
from distributed.utils import silence_logging_cmgr

from lmextract.base import reduce_gc_frequency, require, wrap_errors

from . import worker
from .artifacts import ArtifactMissingError, ArtifactReference, BroadcastPlugin, iter_file_chunk_plugins

log = logging.getLogger(__name__)

TASKS_PER_WORKER = 2  # Submitted at once, so that no worker waits for its next task.
RESUME_HINT = "The same command resumes from the finished batches"
CONNECTION_LOST_MESSAGE = f"the connection to the Dask scheduler was lost. {RESUME_HINT}"
LOCAL_CLUSTER_CONFIG = {
    # The web pages would be served without a client certificate.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # The default limits a worker to one thread, and has the allocator return freed pages at once, which is slow.
    "distributed.nanny.pre-spawn-environ": {},
    "distributed.worker.profile.enabled": False,
}


class DaskConnection:
    """Starts `worker_count` local workers, or connects to the scheduler at `address`, when it is first used."""

    def __init__(self, worker_count: int | None, address: str | None) -> None:
        self.name = f"lmextract-{uuid.uuid4().hex}"  # Other commands may share the cluster.
        self._worker_count = worker_count
        self._address = address
        self._exit_stack = ExitStack()
        self._plugin_names: set[str] = set()
        self._client: Client | None = None

    def get_client(self) -> Client:
        """Return the Dask client, creating it on first use. Raise `ConnectionError` if it is no longer connected."""
        if self._client is None:
            self._exit_stack.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}))
            self._client = self._start_cluster() if self._address is None else self._connect_to_scheduler(self._address)
        if self._client.status != "running":
            raise ConnectionError(CONNECTION_LOST_MESSAGE)
        return self._client

    def close(self) -> None:
        """Stop a local cluster, or remove this connection's data from a remote one and disconnect."""
        self._exit_stack.close()

    def get_worker_count(self) -> int:
        """Return the number of workers, and at least 1."""
        return self._worker_count or max(1, len(self.get_client().nthreads()))

    def unload_engines(self) -> None:
        """Have every worker free its engine."""
        if self._client:
            self._client.run(worker.unload_engines, on_error="ignore")

    def broadcast_value(self, value: Any) -> str | None:
        """Send `value` to every present and future worker, and return its name there. None is not sent."""
        if value is None:
            return None
        name = f"{self.name}-{len(self._plugin_names)}"
        self._register_plugin(name, BroadcastPlugin(value))
        return name

    def run_on_each_worker(self, task: Callable[..., Any], spec: Any) -> list[Any]:
        """Run `task(spec, worker_address)` once for each present worker, or once anywhere if there is none yet."""
        addresses: list[Any] = list(self.get_client().nthreads()) or [None]
        return list(self.map_tasks(task, spec, addresses, items_are_workers=True))

    def map_tasks(
        self,
        task: Callable[..., Any],
        spec: Any,
        items: Iterable[Any],
        *arguments: Any,
        items_are_workers: bool = False,
    ) -> Iterator[Any]:
        """Run `task(spec, item, *arguments)` for each of `items`, and yield the results as they finish.

        With `items_are_workers`, each item is the address of the worker that should run it. Only a few tasks are
        submitted ahead, so that memory does not grow with the job, and no result waits long to be stored.
        """
        client = self.get_client()
        remaining_items = iter(items)
        pending: dict[Any, tuple[Any, set[str]]] = {}  # By future: its item, and the plugins that preceded it.
        completed = as_completed(loop=client.loop)

        def submit_task(item: Any) -> None:
            placement = {"workers": [item], "allow_other_workers": True} if items_are_workers and item else {}
            future = self.get_client().submit(worker.run_task, task, spec, item, *arguments, pure=False, **placement)
            pending[future] = item, set(self._plugin_names)
            completed.add(future)

        def submit_next_tasks() -> None:
            for item in islice(remaining_items, max(0, TASKS_PER_WORKER * self.get_worker_count() - len(pending))):
                submit_task(item)

        try:
            submit_next_tasks()
            for future in completed:
                item, earlier_plugin_names = pending.pop(future)
                result = _get_result(future)
                future.release()
                if isinstance(result, ArtifactMissingError):
                    artifact = result.artifact
                    require(artifact.plugin_name not in earlier_plugin_names, f"a worker did not get {artifact.name}")
                    self._send_artifact(artifact)
                    submit_task(item)
                elif isinstance(result, Exception):
                    raise result
                else:
                    yield result
                    submit_next_tasks()
        finally:
            for future in pending:
                future.release()

    def _start_cluster(self) -> Client:
        """Start a scheduler and the workers on loopback, and return a client for them."""
        self._exit_stack.enter_context(dask.config.set(LOCAL_CLUSTER_CONFIG))
        with wrap_errors("cannot start the workers", Exception):
            cluster = LocalCluster(
                n_workers=self._worker_count,
                threads_per_worker=1,
                host="127.0.0.1",
                security=True,  # TLS with a fresh key, so that the machine's other users cannot submit tasks.
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
                memory_limit=0,  # The engine plans its own memory.
                silence_logs=logging.CRITICAL,
                preload=[
                    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)",  # The client handles Ctrl-C.
                    f"import lmextract.base; lmextract.base.{reduce_gc_frequency.__name__}()",
                ],
            )
            self._exit_stack.enter_context(cluster)
            return self._exit_stack.enter_context(Client(cluster, set_as_default=False))

    def _connect_to_scheduler(self, address: str) -> Client:
        """Return a client for the running scheduler at `address`."""
        self._exit_stack.enter_context(silence_logging_cmgr(logging.CRITICAL))  # Its tracebacks would hide the error.
        with wrap_errors(f"cannot reach the Dask scheduler at {address}", Exception):
            client = self._exit_stack.enter_context(Client(address, set_as_default=False))
        self._exit_stack.callback(self._clean_up_workers)
        if not client.nthreads():
            log.info("Waiting for a worker to join %s.", address)
        return client

    def _send_artifact(self, artifact: ArtifactReference) -> None:
        """Copy the directory of `artifact` to the workers, unless that is done already."""
        if artifact.plugin_name not in self._plugin_names:
            for name, plugin in iter_file_chunk_plugins(artifact):
                self._register_plugin(name, plugin)

    def _register_plugin(self, name: str, plugin: WorkerPlugin) -> None:
        """Install `plugin` on all workers under `name`, and remember it for the cleanup."""
        self._plugin_names.add(name)
        self.get_client().register_plugin(plugin, name=name)

    def _clean_up_workers(self) -> None:
        """Remove the plugins and the engines of this connection from a cluster that outlives it."""
        with suppress(Exception):  # The cluster may be gone.
            for name in self._plugin_names:
                self.get_client().unregister_worker_plugin(name)
            self.unload_engines()


def _get_result(future: Any) -> Any:
    """Return the result of `future`, and translate Dask's failures into one-line errors."""
    try:
        return future.result()
    except KilledWorker as error:
        message = f"one batch killed every worker that tried it; lower `memory`. {RESUME_HINT}"
        raise ChildProcessError(message) from error
    except CancelledError as error:
        raise ConnectionError(CONNECTION_LOST_MESSAGE) from error
    except Exception as error:  # For example, a worker has no lmextract, or another version of it.
        raise ChildProcessError(f"a worker failed: {type(error).__name__}: {error}") from error
