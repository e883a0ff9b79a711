"""Each rank takes a tile by its local rank, and runs a model there. The first to come starts the daemon.

COTILE_CPU_TILES=2 mpirun -n 12 --oversubscribe python examples/mpi_ranks.py model.onnx '{"x": [1, 2]}'
"""

import json
import os
import sys

import cotile


def main(path: str, inputs: str) -> None:
    with cotile.connect(tile="rank") as client:
        outputs = client.load(path).run(json.loads(inputs))
        report = {
            "rank": int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("PMI_RANK", "-1")),
            "daemon": client.status()["pid"],
            "tile": client.device,
            "outputs": {name: value.tolist() for name, value in outputs.items()},
        }
    sys.stdout.write(json.dumps(report) + "\n")  # One write, so that the ranks' lines stay whole.


if __name__ == "__main__":
    main(*sys.argv[1:])
