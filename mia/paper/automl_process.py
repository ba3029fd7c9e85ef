"""The script that runs auto-sklearn in its own environment: `automl_process.py fit|predict DIRECTORY`.

It must run under Python 3.9, and cannot import lmextract.
"""

import json
import pickle
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from autosklearn.classification import AutoSklearnClassifier
from autosklearn.util.logging_ import LogRecordStreamHandler
from sklearn.dummy import DummyClassifier


def discard_log_stream(handler: Any) -> None:
    """Read the connection of a log server's request `handler` to its end, without parsing the data."""
    while handler.rfile.read(2**16):
        pass


def fit_model(features: Any, request: dict[str, Any], directory: Path) -> None:
    """Fit auto-sklearn on the DataFrame `features` with the labels and limits in `request`, and pickle the model."""
    # The log server would unpickle anything that another local user sent to its loopback port.
    LogRecordStreamHandler.handle = discard_log_stream
    train_fraction = (request["validation_start"] + 0.5) / len(features)
    model = AutoSklearnClassifier(
        time_left_for_this_task=request["total_seconds"],
        per_run_time_limit=request["seconds_per_model"],
        memory_limit=request["address_space_megabytes"],
        resampling_strategy_arguments={"shuffle": False, "train_size": train_fraction},
        dataset_compression=False,  # Subsampling would mix the training and validation sets.
        tmp_folder=str(directory / "work"),
        n_jobs=1,  # More jobs start a Dask dashboard that listens on all interfaces.
    )
    model.fit(features, np.array(request["labels"], int))
    if all(isinstance(member, DummyClassifier) for _, member in model.get_models_with_weights()):
        sys.exit("it found no model better than a constant prediction; use more examples or a larger `time_budget`")
    (directory / "model.pickle").write_bytes(pickle.dumps(model))


def main(command: str, directory: Path) -> None:
    """Run `command`, "fit" or "predict", on the request in `directory`, and write the result there."""
    request = json.loads((directory / "request.json").read_bytes())
    features = pd.DataFrame(np.load(directory / "numeric_features.npy")).rename(columns=str)
    for name, texts in request["text_columns"].items():
        features[name] = pd.array(texts, dtype="string")
    if command == "fit":
        fit_model(features, request, directory)
    else:
        model = pickle.loads((directory / "model.pickle").read_bytes())
        np.save(directory / "probabilities.npy", model.predict_proba(features)[:, 1])


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
