"""skl2onnx converts a classifier, whose outputs are strings and a sequence of maps."""

import numpy as np
import onnxruntime
from skl2onnx import to_onnx
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier

iris = load_iris()
x = iris.data.astype(np.float32)
forest = RandomForestClassifier(20, max_depth=3, random_state=0).fit(x, iris.target_names[iris.target])
labels, maps = onnxruntime.InferenceSession(to_onnx(forest, x[:1]).SerializeToString()).run(None, {"X": x})
np.savez("results.npz", labels=labels.tolist(), chances=[[each[name] for name in forest.classes_] for each in maps])
