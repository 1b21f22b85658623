import pytest
import torch
from torch import nn
from torch.nn import functional

from pomona.errors import InputError
from pomona.models.layers.attention.dmixer import OSRA, DMixer, DMixerP, IDConv
from tests.models.helpers import create_noise, randomize_norms

SIZES = [(2, 3), (7, 7), (9, 20)]


def test_idconv_with_equal_kernels_is_a_standard_depthwise_convolution():
    conv, x = IDConv(8), create_noise(2, 8, 9, 5)
    with torch.no_grad():
        conv.bank[1], conv.bias[1] = conv.bank[0], conv.bias[0]
    expected = functional.conv2d(x, conv.bank[0].view(8, 1, 7, 7), conv.bias[0], padding=3, groups=8)
    torch.testing.assert_close(conv(x), expected)


@pytest.mark.parametrize("size", SIZES)
def test_idconv_matches_a_reference_with_adaptive_pooling(size):
    batch = create_noise(3, 8, *size, dtype=torch.float64)
    conv = randomize_norms(IDConv(8).double(), batch)
    for x, y in zip(batch.split(1), conv(batch), strict=True):
        cells, mean = (
            conv.choose(functional.adaptive_avg_pool2d(x, bins)).view(2, 8, -1).softmax(0) for bins in (7, 1)
        )
        kernel, bias = (cells * conv.bank).sum(0).view(8, 1, 7, 7), (mean[..., 0] * conv.bias).sum(0)
        torch.testing.assert_close(y, functional.conv2d(x, kernel, bias, padding=3, groups=8)[0])


@pytest.mark.parametrize(("reduction", "key_count"), [(1, 6 * 10), (2, 3 * 5)])
def test_osra_matches_explicit_softmax_attention(reduction, key_count):
    attention, x = OSRA(8, 2, reduction).eval(), create_noise(1, 8, 6, 10)
    reduced = attention.shrink(x)
    key, value = attention.key_and_value(reduced + attention.local(reduced)).reshape(2, 2, 4, key_count)
    weights = (attention.query(x).reshape(2, 4, -1).mT @ key / 4**0.5).softmax(2)
    torch.testing.assert_close(attention(x), (value @ weights.mT).view(x.shape))


def test_dmixerp_adds_the_halves_crosswise():
    mixer, x = DMixerP(32, stride=32).eval(), create_noise(2, 32, 4, 5)
    mixer.enhance = mixer.leave = nn.Identity()
    attended, local = mixer.attention(mixer.enter(x)), mixer.local(mixer.enter(x))
    torch.testing.assert_close(mixer(x), attended + local.roll(8, 1))


@pytest.mark.parametrize("mixer_type", [DMixer, DMixerP])
@pytest.mark.parametrize("stride", [4, 8, 16, 32])
def test_mixer_preserves_the_input_shape(mixer_type, stride):
    mixer = mixer_type(32, stride)
    for size in SIZES:
        assert mixer(create_noise(2, 32, *size)).shape == (2, 32, *size)


@pytest.mark.parametrize(("channels", "message"), [(30, "must be even"), (20, "divisible by heads=8")])
def test_dmixer_rejects_indivisible_channels(channels, message):
    with pytest.raises(InputError, match=message):
        DMixer(channels, stride=32)
