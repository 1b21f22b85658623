"""timm models by name. Nothing is downloaded unless pretrained weights or a hub model are requested.

A module with pretrained weights builds the same structure whatever `builder.load_pretrained` is. When that is
False, `create_timm_model` and `create_pretrained_classifier` download and read nothing: they return an
untrained model with the same `pretrained_cfg`, from which it is harmless to copy. After copying, the module
calls `builder.mark_pretrained(get_weights_source(model), *modules)`.
"""

import logging
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from pomona.errors import InputError, suggest_choices
from pomona.models.builder import ModelBuilder
from pomona.models.features import FeaturePyramid, FeatureSpec
from pomona.models.weights.metadata import find_timm_weights_file, validate_timm_config


class TimmBackbone(FeaturePyramid):
    """timm's feature extractor `name`, with its input normalization and BatchNorm settings.

    Args:
        pretrained: True for timm's weights, or the path of a weights file or directory.
        options: Passed to `timm.create_model`, for example `img_size` or `drop_path_rate`.
    """

    wraps_timm = True  # `enable_cpu_kernels` replaces the layers in `features`
    mean: Tensor
    deviation: Tensor

    def __init__(
        self, builder: ModelBuilder, name: str, pretrained: bool | str = False, **options: Any
    ) -> None:
        super().__init__()
        create_model = partial(create_timm_model, builder, "model.backbone.name", name, features_only=True)
        all_features = create_model(False, **options).feature_info.info
        index_by_stride = {info["reduction"]: index for index, info in enumerate(all_features)}
        if missing := [level for level in builder.levels if 2**level not in index_by_stride]:
            raise InputError(
                f"model.levels={list(builder.levels)}: {name} has no level {missing[0]}. "
                f"Level k has stride 2^k, and its strides are {', '.join(map(str, index_by_stride))}."
            )
        out_indices = [index_by_stride[2**level] for level in builder.levels]
        self.features = create_model(pretrained, out_indices=out_indices, **options)
        self._drop_unused_stages()
        if pretrained:
            builder.mark_pretrained(get_weights_source(self.features), self.features)
        self.is_nhwc = getattr(self.features, "output_fmt", None) == "NHWC"
        info, timm_config = self.features.feature_info, self.features.pretrained_cfg
        self.outputs = list(map(FeatureSpec, info.channels(), info.reduction()))
        self.register_buffer("mean", torch.tensor(timm_config["mean"]).view(3, 1, 1))
        self.register_buffer("deviation", torch.tensor(timm_config["std"]).view(3, 1, 1))
        self.attention = builder.build_attention("end", *self.outputs[-1])

    def _drop_unused_stages(self) -> None:
        """timm prunes the stages after the last output, except in its EfficientNets and MobileNets."""
        last_output = self.features.feature_info.get_dicts()[-1]
        if "stage" in last_output and isinstance(getattr(self.features, "blocks", None), nn.Sequential):
            self.features.blocks = self.features.blocks[: last_output["stage"]]

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self.features((images - self.mean) / self.deviation)
        *finer, coarsest = (x.permute(0, 3, 1, 2) if self.is_nhwc else x for x in features)
        return [*finer, self.attention(coarsest)]


def create_timm_model(
    builder: ModelBuilder, key: str, name: str, pretrained: bool | str, **options: Any
) -> Any:
    """Return `timm.create_model(name, **options)`, or raise InputError.

    Args:
        key: The config key that holds `name`, for error messages.
        pretrained: True for timm's weights, or the path of a weights file or directory.
    """
    timm, name, node_key = _import_timm(), str(name).removeprefix("timm/"), key.rpartition(".")[0]
    if ":" not in name and not timm.is_model(name):
        hint = suggest_choices(name.partition(".")[0], timm.list_models())
        hint = hint if len(hint) < 200 else "`timm.list_models()` lists them."
        raise InputError(f"{key}: timm has no model {name!r}. {hint}")
    should_load, weights_file = bool(pretrained) and builder.load_pretrained, None
    if should_load and pretrained is not True:
        key = f"{node_key}.pretrained"
        weights_file = find_timm_weights_file(key, str(pretrained))
        overlay = {"file": str(weights_file), "custom_load": False}
        options["pretrained_cfg_overlay"] = options.get("pretrained_cfg_overlay", {}) | overlay
    rng_state = torch.get_rng_state()
    try:
        model = timm.create_model(name, pretrained=should_load, **options)
    except Exception as error:  # the errors of timm and the hub client share no narrower base class
        action = "load the pretrained weights" if should_load else "build the features"
        rejected = (option for option in options if f"keyword argument {option!r}" in str(error))
        hint = "".join(f". Set {node_key}.{option}=null." for option in rejected)
        raise InputError(f"{key}: timm could not {action} of {name!r}: {error!s:.400}{hint}") from error
    if weights_file:
        validate_timm_config(key, weights_file, model.pretrained_cfg)
        # timm silently skips the layers that a file lacks, so they keep their random initial values.
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(rng_state)
            if missing := _find_unloaded_parameter(model, timm.create_model(name, **options)):
                raise InputError(f"{key}={pretrained} does not hold the weights of {name}: no {missing}.")
    return model


def _find_unloaded_parameter(model: nn.Module, untrained: nn.Module) -> str | None:
    for (name, loaded), initial in zip(model.named_parameters(), untrained.parameters(), strict=True):
        if loaded.ndim > 1 and initial.min() < initial.max() and torch.equal(loaded, initial):
            return name
    return None


def create_pretrained_classifier(builder: ModelBuilder, pretrained: bool | str, default_name: str) -> Any:
    """Return timm's classifier `default_name` if `pretrained` is True.

    Otherwise `pretrained` is the timm name or the path of other weights for the same architecture.
    """
    key, name = "model.detector.pretrained", str(pretrained).removeprefix("timm/")
    if pretrained is True or not (name.startswith("hf-hub:") or _import_timm().is_model(name)):
        return create_timm_model(builder, key, default_name, pretrained)
    if Path(name).exists():
        raise InputError(f"{key}={name} is both a path and a timm model name. Write ./{name} for the path.")
    model = create_timm_model(builder, key, name, pretrained=True)
    if model.pretrained_cfg["architecture"] != (architecture := default_name.partition(".")[0]):
        raise InputError(f"{key}={name} must name weights of {architecture}, such as {default_name}.")
    return model


def get_weights_source(model: Any) -> str:
    """Return the file, hub ID or architecture from which the timm `model` loads its weights."""
    timm_config = model.pretrained_cfg
    return str(timm_config.get("file") or timm_config.get("hf_hub_id") or timm_config["architecture"])


def _import_timm() -> ModuleType:
    import timm  # takes a second, and most models do not need it

    # A backbone has no classifier, so timm would warn that the classifier's weights are unexpected.
    logging.getLogger("timm.models._builder").setLevel(logging.ERROR)
    return timm
