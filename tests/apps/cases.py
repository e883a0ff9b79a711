"""The programs to run, and what is expected of each under `cotile exec`."""

from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
#: The Makefile exports these.
SMOLLM2, T5 = ROOT / "build/models/smollm2", ROOT / "build/models/t5-small"


@dataclass(frozen=True)
class Case:
    #: The program is `programs/NAME.py`. It writes `results.npz` in its working directory.
    name: str
    package: str
    what: str
    arguments: tuple = ()
    #: The part of the program that is meant to run in-process, if any. The daemon must serve the rest.
    in_process: str = ""
    #: A light case needs no PyTorch.
    light: bool = False


def _optimum(name, what, *arguments):
    yield Case(name, "optimum-onnx", what, arguments)
    yield Case(name, "optimum-onnx", "the same with `io_binding`", (*arguments, "--io-binding"))


CASES = [
    *_optimum("optimum_features", "MiniLM, feature extraction"),
    *_optimum("optimum_smollm2", "SmolLM2-135M, generating with its cache", SMOLLM2),
    *_optimum("optimum_t5", "t5-small, translating with four beams", T5),
    Case(
        "sentence_transformers_o3",
        "sentence-transformers",
        "MiniLM, before and after its O3 export",
        in_process="the optimiser",
    ),
    Case("fastembed_minilm", "fastembed", "MiniLM, embedding", light=True),
    Case("piper_speech", "piper-tts", "a voice, after `onnxruntime.set_seed`", light=True),
    Case(
        "extensions_tokenizer",
        "onnxruntime-extensions",
        "its `BertTokenizer` operator, then MiniLM",
        in_process="the tokenizer",
        light=True,
    ),
    Case(
        "quantize_minilm",
        "onnxruntime",
        "`quant_pre_process` and `quantize_dynamic`, then MiniLM in int8",
        in_process="the optimiser",
        light=True,
    ),
    Case("rapidocr_page", "rapidocr", "finding and reading lines of text", light=True),
    Case("magika_files", "magika", "identifying file types", light=True),
    Case("silero_stream", "silero-vad", "a stream of audio, with its state"),
    Case("skl2onnx_forest", "skl2onnx", "a random forest, with strings and maps as outputs", light=True),
]
