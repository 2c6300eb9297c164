import functools

import torch

from koja.training.ordered_sum import OrderedSum, pack
from koja.training.ranks import Ranks


def row(number):
    """With a negative zero, a weight without dimensions, and one that is not laid out row by row."""
    drawn = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(number)) * 10**number
    return [drawn.contiguous(memory_format=torch.channels_last), torch.tensor(-0.0), drawn[0, 0, 0].clone()]


def add_by_both_routes(rank, meeting_place):
    Ranks(rank, 2, rank, 2, meeting_place).join(on_gpu=False)
    for ranks_here in (2, 1):
        add = OrderedSum(Ranks(rank, 2, local_size=ranks_here))
        for counts in ([1, 1], [2, 0], [0, 1], [2, 1], [1, 1]):
            rows = [row(sum(counts[:rank]) + number) for number in range(counts[rank])]
            out = rows[0] if rows else row(9)
            add(rows, counts, out)
            expected = functools.reduce(torch.add, map(pack, map(row, range(sum(counts)))), torch.tensor(0.0))
            assert pack(out).numpy().tobytes() == expected.numpy().tobytes(), (ranks_here, counts)
            assert out[0].is_contiguous(memory_format=torch.channels_last)
    torch.distributed.destroy_process_group()


def test_shared_memory_and_messages_add_to_the_bytes_that_one_process_does(tmp_path):
    torch.multiprocessing.spawn(add_by_both_routes, (f"file://{tmp_path}/meeting",), nprocs=2)
