"""Follow a loader that sets the epoch by its own count of passes, as accelerate's and Fabric's do.

That count starts from 0 again after a restart, so the epoch stays ahead of it from then on.
"""

from dataclasses import dataclass


@dataclass
class LoaderCount:
    count: int | None = None  # the loader's, when it last set the epoch
    ahead: int = 0  # how far the epoch is ahead of that count
    has_moved: bool = False  # the epoch, since then, as the loader restored its own iterator

    def epoch_at(self, count: int, epoch: int, is_resuming: bool) -> int:
        """The loader begins its pass number `count`, and the sampler is at `epoch`."""
        if is_resuming:
            self.ahead = epoch - count
        elif self.has_moved and self.count is not None:
            self.ahead = epoch - self.count
        self.count = count
        self.has_moved = False
        return max(count + self.ahead, 0)
