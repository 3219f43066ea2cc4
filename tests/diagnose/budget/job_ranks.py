"""Two ranks with their own samples, models and memory. Each checks its own results."""

import pytest
import torch.distributed as distributed
from diagnose.budget.test_find import LENGTHS, MEMORY, Step, attention, find, heaviest
from support import flat

from seqbatch import BucketSampler

if __name__ == "__main__":
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    step = Step([attention, lambda count, n: count * (9000 + 20 * n)][rank])
    budget = find(step, [LENGTHS, LENGTHS // 2][rank], MEMORY + rank)
    assert heaviest(step, budget, world_size=1) <= MEMORY
    printed = [None, None]
    distributed.all_gather_object(printed, str(budget).splitlines()[-1])
    assert printed[0] == printed[1]

    with pytest.raises((ValueError, RuntimeError), match="No sample fits"):
        find(Step(attention, limit=rank * MEMORY))

    sampler = BucketSampler(LENGTHS, max_tokens=2000, shapes=4, heaviest_first=True)
    assert sampler.gather(flat(sampler)) == list(range(len(LENGTHS)))
    distributed.barrier()
    distributed.destroy_process_group()
