"""The language models that optimum exports. That takes PyTorch, so the Makefile does it in another environment."""

from typing import Any

import numpy as np

from benchmarks.workloads import FOLDER, Feed


def path(name: str) -> str:
    if not (model := FOLDER / name / "model.onnx").exists():
        raise SystemExit(f"export it first: make build/models/{name}/model.onnx")
    return str(model)


def first_step(session: Any, prompt: Any) -> Feed:
    """A decoder's inputs for a prompt's tokens, with empty caches."""
    ids = np.array([prompt], np.int64)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    for port in session.get_inputs():
        if port.name.startswith("past"):
            feed[port.name] = np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32)
    return feed
