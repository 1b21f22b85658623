import torch

from pomona.models.layers.attention.ema import EMA


def test_ema_matches_the_published_formula():
    torch.manual_seed(0)
    ema, x = EMA(12, groups=3), torch.randn(2, 12, 5, 7)
    torch.nn.init.normal_(ema.norm.bias)
    groups = x.view(6, 4, 5, 7)
    gates = ema.gate(torch.cat([groups.mean(3), groups.mean(2)], 2)[..., None]).sigmoid()
    gated, local = ema.norm(groups * gates[:, :, :5] * gates[:, :, 5:].mT), ema.local(groups)
    weights = sum(
        torch.einsum("nc,nchw->nhw", query.mean((2, 3)).softmax(1), key)
        for query, key in ((gated, local), (local, gated))
    )
    torch.testing.assert_close(ema(x), (groups * weights[:, None].sigmoid()).view_as(x))
