"""Find out which process this is and who shards the batches, and gather all ranks' results."""

from dataclasses import dataclass
from typing import Any

from seqbatch._base.arguments import Array
from seqbatch._frameworks.accelerate import Preparation, has_accelerator
from seqbatch._loading.ranks import Ranks, has_process_group, own_rank
from seqbatch._samples.structure import map_tensors

Shard = tuple[int, int] | None  # the rank and world size by which accelerate shards a loader


@dataclass(frozen=True)
class Placement:
    rank: int
    world_size: int
    source: str
    deals_for_all: bool = False  # yield every rank's batches in turn, for accelerate to shard
    is_found: bool = False  # and not given, so all ranks are expected to make each pass

    @property
    def batches_per_step(self) -> int:
        return self.world_size if self.deals_for_all else 1


def find_placement(rank: int | None, world_size: int | None, shard: Shard) -> Placement:
    """In order: a prepared loader, the arguments, a live Accelerator, the process group."""
    by_accelerate = "accelerate, which shards"
    if shard is not None and shard[1] > 1:
        if world_size != 1 and (rank not in (None, shard[0]) or world_size not in (None, shard[1])):
            raise ValueError(
                f"accelerator.prepare shards this loader as rank {shard[0]} of {shard[1]}, and the "
                f"sampler would shard it again with rank={rank} and world_size={world_size}. Leave "
                "out both arguments, or do not prepare this loader."
            )
        return Placement(*shard, by_accelerate, deals_for_all=True, is_found=True)
    if rank is None and world_size is None:
        if shard is not None:
            return Placement(*shard, by_accelerate)
        if has_process_group() and has_accelerator():  # until a loader calls, prepared or not
            return Placement(*own_rank(None, None), by_accelerate, deals_for_all=True)
    if rank is not None and world_size is not None:
        return Placement(rank, world_size, "the arguments")
    source = "the process group" if has_process_group() else "no process group"
    return Placement(*own_rank(rank, world_size), source, is_found=True)


def shard_of(loader: Preparation) -> Shard:
    """With a tensor- or context-parallel mesh, these are the data-parallel rank and size."""
    if loader.dispatches and has_process_group():
        return own_rank(None, None)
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
        shares = Ranks(group).objects((indices, copies))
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
