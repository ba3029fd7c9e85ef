"""LightGBM models that predict an additive correction to given log-odds. LightGBM is imported on first use."""

from typing import Any

import numpy as np

BOOSTING_ROUNDS = 50
LIGHTGBM_PARAMETERS = {
    "objective": "binary",
    "learning_rate": 0.18,
    "num_leaves": 15,
    "max_depth": 5,
    "min_data_in_leaf": 40,
    "feature_fraction": 0.6,
    "lambda_l2": 20,
    "max_bin": 127,
    "feature_pre_filter": False,  # The filter would drop all features of a very small run, where they are constant.
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}


def fit_booster(features: np.ndarray, labels: np.ndarray, prior_log_odds: np.ndarray, feature_names: list[str]) -> Any:
    """Train a `lightgbm.Booster` on `features` and binary `labels`, with `prior_log_odds` as the initial scores."""
    import lightgbm

    dataset = lightgbm.Dataset(features, labels, init_score=prior_log_odds, feature_name=feature_names)
    return lightgbm.train(LIGHTGBM_PARAMETERS, dataset, BOOSTING_ROUNDS)


def predict_corrections(booster: Any, features: np.ndarray) -> np.ndarray:
    """Return the raw output of `booster` for each row of `features`, which is added to that row's prior log-odds."""
    return booster.predict(features, raw_score=True, num_threads=1) if len(features) else np.zeros(0)


def load_booster(model_text: bytes) -> Any:
    """Parse a `lightgbm.Booster` from `model_text`, in LightGBM's text format."""
    import lightgbm

    return lightgbm.Booster(model_str=model_text.decode())
