import torch

from pomona.models.layers.blocks.dwr import DWR


def test_dwr_has_a_receptive_radius_of_six_and_a_residual_connection():
    torch.manual_seed(0)
    block, x = DWR(8, shortcut=False).eval(), torch.randn(1, 8, 21, 21, requires_grad=True)
    receptive_field = torch.autograd.grad(block(x)[..., 10, 10].sum(), x)[0].abs().sum((0, 1)).nonzero()
    assert (receptive_field - 10).abs().max() == 6
    torch.nn.init.zeros_(block.merge.weight)
    torch.nn.init.zeros_(block.merge.bias)
    assert block(x).equal(x)
