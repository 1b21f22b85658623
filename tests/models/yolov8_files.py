"""Checkpoints with the structure, module paths and tensor shapes of YOLOv8n, and random weights."""

import sys
from types import ModuleType
from unittest.mock import patch

import torch
from torch import nn

MODULE_PATH = "ultralytics.nn.modules"
Container = type("Container", (nn.Module,), {"__module__": MODULE_PATH})


class CallOnLoad:
    """Unpickling an instance calls `function(*arguments)`."""

    def __init__(self, function, arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def build_container(**children):
    module = Container()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def build_conv_block(in_channels, out_channels, kernel=1):
    conv = nn.Conv2d(in_channels, out_channels, kernel, bias=False)
    return build_container(conv=conv, bn=nn.BatchNorm2d(out_channels), act=nn.SiLU())


def build_c2f(in_channels, out_channels, repeats=1):
    hidden = out_channels // 2
    bottlenecks = nn.ModuleList(
        build_container(cv1=build_conv_block(hidden, hidden, 3), cv2=build_conv_block(hidden, hidden, 3))
        for _ in range(repeats)
    )
    return build_container(
        cv1=build_conv_block(in_channels, out_channels),
        cv2=build_conv_block((2 + repeats) * hidden, out_channels),
        m=bottlenecks,
    )


def build_towers(width, out_channels):
    towers = nn.ModuleList()
    for in_channels in (64, 128, 256):
        blocks = build_conv_block(in_channels, width, 3), build_conv_block(width, width, 3)
        towers.append(nn.Sequential(*blocks, nn.Conv2d(width, out_channels, 1)))
    return towers


def build_yolov8n(class_count=80):
    torch.manual_seed(class_count)
    layers = [build_conv_block(3, 16, 3)]
    for width, repeats in ((32, 1), (64, 2), (128, 2), (256, 1)):
        layers += [build_conv_block(width // 2, width, 3), build_c2f(width, width, repeats)]
    layers.append(build_container(cv1=build_conv_block(256, 128), cv2=build_conv_block(512, 256)))
    upsample = concat = nn.Identity()  # they have no weights
    layers += [upsample, concat, build_c2f(384, 128), upsample, concat, build_c2f(192, 64)]
    layers += [build_conv_block(64, 64, 3), concat, build_c2f(192, 128)]
    layers += [build_conv_block(128, 128, 3), concat, build_c2f(384, 256)]
    dfl = build_container(conv=nn.Conv2d(16, 1, 1, bias=False))
    box_towers, class_towers = build_towers(64, 64), build_towers(max(64, class_count), class_count)
    layers.append(build_container(cv2=box_towers, cv3=class_towers, dfl=dfl))
    model = build_container(model=nn.Sequential(*layers))
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.6, 1.4)
    return model


def save_checkpoint(path, content, **options):
    """Call `torch.save` with stub `ultralytics` modules that exist only during the call; return `path`."""
    modules = {name: ModuleType(name) for name in ("ultralytics", "ultralytics.nn", MODULE_PATH)}
    modules[MODULE_PATH].Container = Container
    with patch.dict(sys.modules, modules):
        torch.save(content, path, **options)
    return path
