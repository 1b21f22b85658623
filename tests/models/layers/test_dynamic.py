import pytest
import torch

from pomona.models.layers.convs.dynamic import PooledNorm, convolve_per_sample
from tests.models.helpers import create_noise


def test_pooled_norm_uses_and_keeps_the_running_statistics_for_a_batch_of_one():
    norm = PooledNorm(4)
    norm(torch.randn(8, 4))
    running_mean, x = norm.running_mean.clone(), torch.randn(1, 4)
    torch.testing.assert_close(norm.train()(x), norm.eval()(x))
    assert torch.equal(norm.running_mean, running_mean)


class PerSampleConv(torch.nn.Module):
    def forward(self, x, kernels):
        return convolve_per_sample(x, kernels, stride=2)


@pytest.mark.parametrize("group_width", [1, 4])
def test_exported_per_sample_convolution_accepts_any_batch_size(group_width):
    x = create_noise(3, 4, 7, 6, dtype=torch.float64)
    kernels = torch.randn(3, 8, 3, 3, group_width, dtype=torch.float64)
    batch = {0: torch.export.Dim("batch")}
    exported = torch.export.export(PerSampleConv(), (x[:2], kernels[:2]), dynamic_shapes=(batch, batch))
    torch.testing.assert_close(exported.module()(x, kernels), convolve_per_sample(x, kernels, stride=2))
