"""The Parquet example, logging each step. With a number, it is killed after that many in all."""

import json
import os
import signal
import sys
from pathlib import Path

import torch.distributed as distributed
import with_parquet

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    distributed.init_process_group("gloo")
    log = folder / f"{distributed.get_rank()}.json"
    seen = json.loads(log.read_text()) if log.exists() else []
    for epoch, batch, weight in with_parquet.train(folder):
        seen.append([epoch, batch["index"].tolist(), weight])
        log.write_text(json.dumps(seen))
        distributed.barrier()
        if str(len(seen)) in sys.argv[2:]:
            os.killpg(os.getpid(), signal.SIGKILL)  # torchrun makes a group of it and its workers
    distributed.destroy_process_group()
