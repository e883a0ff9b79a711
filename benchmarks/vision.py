"""ResNet-18 as ONNX."""

from pathlib import Path

from onnx import TensorProto

from benchmarks.graphs import Graph


def resnet18(folder: Path) -> Path:
    """Takes `image`, RGB normalised with ImageNet's mean and deviation, and gives 1,000 `logits`."""
    path = folder / "resnet18.onnx"
    if path.exists():
        return path
    graph = Graph("timm/resnet18.a1_in1k")

    def convolve(x: str, layer: str, norm: str, stride: int) -> str:
        kernel = graph.weights[f"{layer}.weight"]
        x = graph.node("Conv", x, graph.constant(kernel), strides=[stride] * 2, pads=[kernel.shape[2] // 2] * 4)
        statistics = graph.parameters(norm, "weight", "bias", "running_mean", "running_var")
        return graph.node("BatchNormalization", x, *statistics)

    x = graph.node("Relu", convolve("image", "conv1", "bn1", 2))
    x = graph.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        halves = f"{block}.downsample.0.weight" in graph.weights
        shortcut = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x
        x = graph.node("Relu", convolve(x, f"{block}.conv1", f"{block}.bn1", 2 if halves else 1))
        x = graph.node("Relu", graph.node("Add", convolve(x, f"{block}.conv2", f"{block}.bn2", 1), shortcut))
    x = graph.node("Flatten", graph.node("GlobalAveragePool", x))
    graph.node("Gemm", x, *graph.parameters("fc", "weight", "bias"), transB=1, output="logits")
    graph.save(
        path, {"image": (TensorProto.FLOAT, ["batch", 3, 224, 224])}, {"logits": (TensorProto.FLOAT, ["batch", 1000])}
    )
    return path
