"""A backbone and a neck that train and export in seconds. They also serve as a user's modules."""

from torch import nn

from pomona.models.backbones.base import StagedBackbone
from pomona.models.layers.conv import ConvNormAct


class Backbone(StagedBackbone):
    def __init__(self, builder):
        super().__init__(builder, nn.Sequential(ConvNormAct(3, 8, 3, 2), ConvNormAct(8, 16, 3, 2)))
        for level in (3, 4, 5):
            stage = f"stage{level - 1}"
            block = builder.build_block(stage, 16, 16, 1, shortcut=True, default=nn.Identity)
            self.add_stage(builder, level, 16, down=builder.build_downsample(stage, 16, 16), block=block)
        self.add_end(builder, 16)


class Neck(nn.Module):
    def __init__(self, builder, inputs):
        super().__init__()
        self.outputs = inputs

    def forward(self, features):
        return features
