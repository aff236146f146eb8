"""One layer on several processes, over torch.distributed."""
