"""Each rank takes a tile by its local rank, and runs a model there. If no daemon runs, the first starts it.

COTILE_CPU_TILES=2 mpirun -n 12 --oversubscribe python examples/mpi_ranks.py model.onnx '{"x": [1, 2]}'
"""

import json
import os
import sys

import cotile

RANKS = ("OMPI_COMM_WORLD_RANK", "PALS_RANKID", "PMI_RANK", "FLUX_TASK_RANK", "SLURM_PROCID")


def main(path: str, inputs: str) -> None:
    with cotile.connect(tile="rank") as client:
        outputs = client.load(path).run(json.loads(inputs))
        report = {
            "rank": next((int(os.environ[name]) for name in RANKS if name in os.environ), None),
            "daemon": client.status()["pid"],
            "tile": client.device,
            "outputs": {name: value.tolist() for name, value in outputs.items()},
        }
    sys.stdout.write(json.dumps(report) + "\n")  # One write, so that the ranks' lines stay whole.


if __name__ == "__main__":
    main(*sys.argv[1:])
