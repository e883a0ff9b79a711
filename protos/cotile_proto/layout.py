"""The names of the files in a compiled result."""

#: What makes a folder a package, in onnxruntime's model-package format.
MANIFEST = "manifest.json"
#: The model of a result for one target.
MODEL = "model.onnx"
#: A folder stands for the first of these that it holds.
FOLDER_MAINS = (MANIFEST, MODEL)
