"""Federated averaging with Flower: `rewriter.federated.server:app` and `rewriter.federated.client:app`."""

import importlib.util

if importlib.util.find_spec("flwr") is None:
    raise ModuleNotFoundError(
        "federated training needs Flower; in rewriter's folder, run: pip install '.[flower]'", name="flwr"
    )
