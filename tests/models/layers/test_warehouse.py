import copy

import pytest
import torch
from torch.nn import functional

from pomona.models.layers.blocks.warehouse import KWC2f, KWConv
from tests.models.helpers import create_detector, create_noise, randomize_norms

BLOCK_INPUT, CONV_INPUT = (
    create_noise(3, 8, 5, 6, dtype=torch.float64),
    create_noise(3, 4, 5, 6, dtype=torch.float64),
)


@pytest.fixture
def block():
    return randomize_norms(KWC2f(8, 8, repeats=2, shortcut=True).double(), BLOCK_INPUT)


def list_convs(block):
    return [module for module in block.modules() if isinstance(module, KWConv)]


def test_kwconv_at_temperature_one_is_a_standard_convolution_on_its_assigned_cells(block):
    block.warehouse.anneal(0, 100)
    kernels = block.warehouse.cells.view(4, 3, 3, 4, 4).permute(0, 3, 4, 1, 2)
    for conv, kernel in zip(list_convs(block), kernels, strict=True):
        torch.testing.assert_close(conv(CONV_INPUT), functional.conv2d(CONV_INPUT, kernel, padding=1))


def test_kwconv_batch_matches_the_per_sample_formula(block):
    block.warehouse.temperature.fill_(0.25)
    conv, cells = list_convs(block)[2], block.warehouse.cells.view(36, 4, 4)
    for x, y in zip(CONV_INPUT.split(1), conv(CONV_INPUT), strict=True):
        kernel = torch.zeros(4, 4, 3, 3, dtype=torch.float64)
        for position, z in enumerate(conv.by_cell(conv.summary(x)).view(9, 37)):
            mixed = sum(
                weight * cell for weight, cell in zip(z[:36] / (z.abs().sum() + 0.001), cells, strict=True)
            )
            kernel[:, :, position // 3, position % 3] = 0.75 * mixed + 0.25 * cells[18 + position]
        torch.testing.assert_close(y, functional.conv2d(x, kernel, padding=1)[0])


def test_attention_is_signed_with_l1_norm_at_most_one(block):
    attention = list_convs(block)[0].compute_attention(CONV_INPUT)
    assert attention.min() < 0 and attention.abs().sum(2).max() <= 1


def test_state_dict_contains_the_warehouse_once(block):
    assert [name for name in block.state_dict() if name.endswith(("cells", "temperature"))] == [
        "warehouse.cells",
        "warehouse.temperature",
    ]


def test_deep_copy_has_an_independent_warehouse(block):
    copied = copy.deepcopy(block)
    torch.nn.init.zeros_(copied.warehouse.cells)
    assert not list_convs(copied)[0](CONV_INPUT).any() and list_convs(block)[0](CONV_INPUT).any()


@pytest.mark.parametrize(("epoch", "epochs", "temperature"), [(10, 300, 0.5), (1, 20, 0.5), (20, 300, 0)])
def test_temperature_decays_linearly(block, epoch, epochs, temperature):
    block.warehouse.anneal(epoch, epochs)
    assert block.warehouse.temperature == temperature


def test_kwc2f_shares_initial_weights_with_c2f():
    baseline, dynamic = (create_detector(override).state_dict() for override in ("", "model/block=kwc2f"))
    shared_keys = baseline.keys() & dynamic.keys()
    assert "backbone.stage2.block.leave.conv.weight" in shared_keys
    assert all(torch.equal(baseline[name], dynamic[name]) for name in shared_keys)
