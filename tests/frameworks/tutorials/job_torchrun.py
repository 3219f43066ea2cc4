"""DDP as in torch's tutorial on fault tolerance, with a snapshot after each step."""

import torch
import torch.distributed as distributed
from frameworks.tutorials import common
from torch.nn.parallel import DistributedDataParallel


def main():
    distributed.init_process_group("gloo")
    model = common.make_model()
    loader = common.loader_of(common.TRAINING, shuffle=True)
    sampler = loader.batch_sampler
    path = common.folder() / "snapshot.pt"
    step = 0
    if path.exists():
        snapshot = torch.load(path, weights_only=True)
        model.load_state_dict(snapshot["model"])
        sampler.resume(snapshot["sampler"])
        step = snapshot["step"]
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    for epoch in range(sampler.epoch, common.EPOCHS):
        sampler.set_epoch(epoch)
        for steps, batch in enumerate(loader, 1):
            optimizer.zero_grad()
            wrapped(batch).data.square().mean().backward()
            optimizer.step()
            step += 1
            common.record(epoch, batch)
            if distributed.get_rank() == 0:
                state = sampler.state_after(steps)
                torch.save({"model": model.state_dict(), "sampler": state, "step": step}, path)
            common.die_at(step)

        held_out = common.loader_of(common.HELD_OUT, shuffle=False)
        with torch.no_grad():
            losses = torch.cat([model.each_loss(batch) for batch in held_out])
        totals = torch.tensor([losses.sum(), len(losses)])
        distributed.all_reduce(totals)

    predictions = held_out.batch_sampler.gather(losses.tolist())
    common.report(model, (totals[0] / totals[1]).item(), predictions)
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
