"""Find out which process this is and who shards the batches, and gather all ranks' results."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as distributed

from seqbatch._base.arguments import Array
from seqbatch._base.ranks import has_process_group
from seqbatch._frameworks.accelerate import Preparation, has_accelerator
from seqbatch._samples.structure import map_tensors

Shard = tuple[int, int] | None  # the rank and world size by which accelerate shards a loader
_BY_ACCELERATE = "accelerate, which shards"


@dataclass(frozen=True)
class Placement:
    rank: int
    world_size: int
    source: str
    deals_for_all: bool = False  # yield every rank's batches in turn, for accelerate to shard

    @property
    def batches_per_step(self) -> int:
        return self.world_size if self.deals_for_all else 1


def find_placement(rank: int | None, world_size: int | None, shard: Shard) -> Placement:
    """In order: the arguments, a prepared loader, a live Accelerator, the process group."""
    if rank is not None and world_size is not None:
        return Placement(rank, world_size, "the arguments")
    if shard is not None and rank in (None, shard[0]) and world_size in (None, shard[1]):
        return Placement(*shard, _BY_ACCELERATE, deals_for_all=True)
    if not has_process_group():
        if rank is None and world_size is None:
            return Placement(0, 1, "no process group")
        raise ValueError(
            f"rank is {rank} and world_size is {world_size}, and there is no process group to "
            "supply the missing one. Pass both, or call torch.distributed.init_process_group."
        )
    found_rank = distributed.get_rank()
    found_size = distributed.get_world_size()
    if world_size not in (None, found_size) or rank not in (None, found_rank):
        raise ValueError(
            f"rank={rank} and world_size={world_size} do not match the process group, where this "
            f"is rank {found_rank} of {found_size}. Pass both to override it, or neither."
        )
    if has_accelerator():  # a guess that it will prepare the loader, until a prepared one calls
        return Placement(found_rank, found_size, _BY_ACCELERATE, deals_for_all=True)
    return Placement(found_rank, found_size, "the process group")


def shard_of(loader: Preparation) -> Shard:
    """With a tensor- or context-parallel mesh, these are the data-parallel rank and size."""
    if loader.dispatches and has_process_group():
        return distributed.get_rank(), distributed.get_world_size()
    return loader.shard or ((0, 1) if loader.is_prepared else None)


def gather_results(
    results: Any, indices: Array, samples: int, world_size: int, group: Any
) -> list[Any]:
    """In dataset order. `indices` are this rank's samples, in the order of its `results`."""
    results = list(results)
    shares: list[Any] = [(indices, results)]
    if world_size > 1:
        if not has_process_group():
            raise ValueError(
                f"gather needs the results of all {world_size} ranks, but there is no process "
                "group. Call torch.distributed.init_process_group first."
            )
        # A view would be sent with all of the tensor that it is part of.
        copies = map_tensors(results, lambda tensor: tensor.detach().to("cpu", copy=True))
        shares = [None] * distributed.get_world_size(group)
        distributed.all_gather_object(shares, (indices, copies), group)
    ordered: list[Any] = [None] * samples
    for rank, (places, values) in reversed([*enumerate(shares)]):
        if len(values) != len(places):  # only now, so that every rank raises and none waits
            where = f" on rank {rank}" if world_size > 1 else ""
            raise ValueError(
                f"gather got {len(values):,} results{where}, but "
                f"the pass had {len(places):,} samples. Pass one for each sample, in the order "
                "that they came: extend a list with each batch's."
            )
        for place, value in zip(places.tolist()[::-1], values[::-1], strict=True):
            ordered[place] = value
    return ordered
