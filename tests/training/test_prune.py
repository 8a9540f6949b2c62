import torch
from helpers import revisits

from cubesr import models
from cubesr.training.prune import prune


@torch.no_grad()
def test_what_is_dead_repeated_or_of_low_rank_goes_without_loss(tmp_path):
    torch.manual_seed(0)
    network = models.build("sen4x", width=16, block_convs=2).eval()
    for block in network.blocks:
        for conv in (block.widen, block.convs[0]):
            conv.weight[:3], conv.bias[:3] = 0, -1
            conv.weight[3], conv.bias[3] = 2 * conv.weight[-1], 2 * conv.bias[-1]
    mix = torch.randn(64, 8) / 3
    network.head.weight[:], network.head.bias[:] = torch.tensordot(mix, network.head.weight[:8], 1), mix[:, 0] / 10
    frames = torch.from_numpy(revisits(3, 64, 96))[None]
    seen, unseen = frames[..., :64], frames[..., 64:]
    wanted = network.predict(unseen).residual

    pruned = prune(network, seen, ((28, 12), (28, 12)), 8)
    reopened = models.load(models.find(models.save(pruned, tmp_path / "pruned.safetensors")))
    assert reopened.config == pruned.config
    assert [conv.out_channels for conv in (reopened.blocks[1].widen, reopened.blocks[1].convs[0])] == [28, 12]
    assert (reopened.predict(unseen).residual - wanted).std() < 0.01 * wanted.std()
