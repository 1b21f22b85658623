"""The base class of backbones that consist of a stem and stages that each halve the resolution."""

from collections import OrderedDict

from torch import Tensor, nn

from pomona.errors import InputError
from pomona.models.builder import ModelBuilder
from pomona.models.features import FeaturePyramid, FeatureSpec


class StagedBackbone(FeaturePyramid):
    """Runs its children in order. Stage k outputs level k + 1, and `end` follows the last stage in use."""

    def __init__(self, builder: ModelBuilder, stem: nn.Module) -> None:
        super().__init__()
        self.stem, self.levels, self.outputs = stem, list(builder.levels), []
        if self.levels[0] < 2 or self.levels[-1] > 5:
            raise InputError(f"model.levels={self.levels}: this backbone has levels 2 to 5.")
        self._output_names = [f"stage{level - 1}" for level in self.levels[:-1]] + ["end"]

    def add_stage(self, builder: ModelBuilder, level: int, channels: int, **layers: nn.Module) -> None:
        """Append the stage that outputs `channels` at `level`: the named `layers`, then its attentions."""
        self._add_layers(builder, f"stage{level - 1}", FeatureSpec(channels, 2**level), layers)

    def add_end(self, builder: ModelBuilder, channels: int, **layers: nn.Module) -> None:
        """Append `end`, which outputs `channels` at the coarsest level: `layers`, then its attentions."""
        self._add_layers(builder, "end", FeatureSpec(channels, 2 ** self.levels[-1]), layers)

    def _add_layers(self, builder: ModelBuilder, name: str, spec: FeatureSpec, layers: dict) -> None:
        attention = builder.build_attention(name, *spec)
        self.add_module(name, nn.Sequential(OrderedDict(layers, attention=attention)))
        if name in self._output_names:
            self.outputs.append(spec)

    def forward(self, x: Tensor) -> list[Tensor]:
        features = []
        for name, module in self.named_children():
            x = module(x)
            if name in self._output_names:
                features.append(x)
        return features
