import torch
from torch.nn import functional

from pomona.models.layers.conv import SPP, RepConv


def test_spp_matches_max_pools_of_sizes_5_9_and_13():
    x = torch.randn(1, 2, 17, 15)
    pools = [functional.max_pool2d(x, size, 1, size // 2) for size in (5, 9, 13)]
    assert SPP()(x).equal(torch.cat([x, *pools], 1))


@torch.no_grad()
def test_repconv_fuses_idempotently_into_one_convolution():
    torch.manual_seed(0)
    conv, x = RepConv(4, 6).double().eval(), torch.randn(2, 4, 5, 6).double()
    for tensor in conv.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.2, 1)
    expected = conv(x)
    for _ in range(2):
        conv.fuse()
        torch.testing.assert_close(conv(x), expected, atol=1e-9, rtol=0)
    assert len(list(conv.parameters())) == 2
