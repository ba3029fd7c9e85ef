"""Saving a benchmark's report as JSON, with a plot."""

import platform
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from lmextract.base import atomic_write
from lmextract.engine import Engine
from lmextract.storage import get_library_versions, write_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ModelSettings(TypedDict):
    """The keys of a report that say what was measured."""

    model: str
    device: str
    dtype: str


def get_model_settings(engine: Engine) -> ModelSettings:
    return {"model": engine.checkpoint.name, "device": engine.device.name, "dtype": engine.device.dtype}


def format_model_settings(settings: ModelSettings) -> str:
    return f"{settings['model']} on {settings['device']} in {settings['dtype']}"


def save_report[Report: Mapping[str, object]](
    name: str, report: Report, plot: Callable[["Figure", Report], None], output_directory: Path
) -> Path:
    """Write `report` to `<name>.json` and its `plot` to `<name>.png` in `output_directory`, and return the JSON path.

    The JSON also records the hardware and the library versions.
    """
    from matplotlib.figure import Figure

    json_path = output_directory / f"{name}.json"
    write_json(json_path, {**report, "machine": _get_machine_info(), "versions": get_library_versions()})
    figure = Figure(layout="constrained")
    plot(figure, report)
    with atomic_write(output_directory / f"{name}.png") as file:
        figure.savefig(file, format="png", dpi=110)
    return json_path


def _get_machine_info() -> dict[str, object]:
    """Return the operating system, CPU, memory size, thread count and GPUs of this machine."""
    import psutil
    import torch

    return {
        "system": platform.platform(),
        "cpu": torch.cpu.get_capabilities()["cpu_name"],
        "memory": psutil.virtual_memory().total,
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
    }
