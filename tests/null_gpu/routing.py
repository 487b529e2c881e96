"""On the null GPU every count that is read back is 0, so no row would reach an expert."""


def route_evenly():
    """Each rank sends equal shares of its rows. The wait for the GPU stays."""
    import torch
    import torch.distributed as dist

    from trainmaster_trainer.models import expert_exchange

    read = expert_exchange.read_traffic

    def evenly(traffic, rows, group):
        read(traffic, rows, group)
        size, rank, counts = group.size(), group.rank(), [torch.tensor([rows]) for _ in range(group.size())]
        if dist.get_backend() != "fake":
            dist.all_gather(counts, torch.tensor([rows]), group)
        shares = (torch.cat(counts)[:, None] * torch.arange(size + 1) // size).diff()
        return torch.stack([shares[rank], shares[:, rank]])

    expert_exchange.read_traffic = evenly
