import pytest
import torch


@pytest.fixture(autouse=True)
def require_cuda():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA GPU is available")
