"""Magika identifies a program's source, a binary and a JSON document."""

import json
import sys
from pathlib import Path

import numpy as np
from magika import Magika

magika = Magika()
document = json.dumps([{"name": f"item {number}", "price": number} for number in range(50)]).encode()
results = [*magika.identify_paths([Path(__file__), Path(sys.executable).resolve()]), magika.identify_bytes(document)]
np.savez("results.npz", types=[each.output.mime_type for each in results], scores=[each.score for each in results])
