"""Generates the Python code for the .proto files: beside them, or under the folder given."""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def generate(output: Path) -> None:
    plugin = Path(sys.executable).with_name("protoc-gen-mypy")
    options = [f"-I{HERE}", f"--plugin={plugin}", f"--python_out={output}", f"--mypy_out=quiet:{output}"]
    files = sorted(str(path) for path in HERE.glob("cotile_proto/v1/*.proto"))
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, *files], check=True)


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if sys.argv[1:] else HERE)
