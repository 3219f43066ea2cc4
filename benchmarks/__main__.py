"""Run the named benchmarks, or all, each in a fresh process, and most on one thread.

SEQBATCH_DATA=folder python -m benchmarks [NAME ...]
"""

import os
import subprocess
import sys
from pathlib import Path

NAMES = [
    *("padding", "budget", "planning", "weights", "packing", "collating", "jobs", "recurrent"),
    *("routes", "ctc", "same_answers", "fidelity", "audio", "tables", "manifests", "finetuning"),
    *("accuracy", "encoders", "shapes", "memory", "streams", "architectures", "flat_rows"),
    *("pretrained", "sources", "ranks", "census", "windows", "decoders", "picture"),
]

if __name__ == "__main__":
    names = sys.argv[1:] or NAMES
    if unknown := set(names) - set(NAMES):
        sys.exit(f"No benchmark {', '.join(unknown)}. Choose from: {', '.join(NAMES)}.")
    if not os.path.isdir(os.environ.get("SEQBATCH_DATA", "")):
        sys.exit("Set SEQBATCH_DATA to the folder of data that docs/benchmarks.md describes.")
    root = Path(__file__).parent.parent
    environment = {
        **os.environ,
        "SEQBATCH_DATA": os.path.abspath(os.environ["SEQBATCH_DATA"]),
        "PYTHONPATH": os.pathsep.join([str(root), str(root / "examples")]),
    }
    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    for name in names:
        own = environment if name in ("jobs", "fidelity", "decoders") else environment | one_thread
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], env=own, check=True)
