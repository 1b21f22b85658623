"""Loss normalization for a batch that is split across ranks.

Each rank's loss is its contribution to the loss of the global batch. A loss that takes its normalizers from
these functions does not depend on the number of ranks.
"""

from torch import Tensor, distributed

from pomona.data.batching import Targets


def get_global_batch_size(local_size: int, targets: Targets) -> int:
    """Return the number of images in the batch across all ranks; this rank has `local_size` of them."""
    return targets.global_batch_size or local_size


def all_reduce_count(count: Tensor, targets: Targets) -> Tensor:
    """Return the sum of `count` across ranks. Every rank must call this, even one without boxes."""
    if targets.global_batch_size is None:
        return count
    total = count.detach().clone()
    distributed.all_reduce(total)
    return total
