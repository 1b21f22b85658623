"""Selects the modules of `model.weights` that all arms of a sweep share, so that none has an advantage."""

import json
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from pomona.config.instantiate import build_detector, explain_model_errors, resolve_model_identity
from pomona.config.paths import find_weights_file
from pomona.config.schema import TrainConfig
from pomona.errors import InputError
from pomona.models.weights.metadata import ALL_MODULES, find_covering_modules, list_name_prefixes
from pomona.runtime import configure_worker_environment


class LayerSignature(NamedTuple):
    """The types of a layer's enclosing modules and of itself, and its tensors' shapes by name."""

    module_types: list[type]
    shapes: dict[str, tuple[int, ...]]


def select_shared_modules(configs: Sequence[TrainConfig]) -> list[list[str] | None]:
    """Return the modules to load for each arm's config; None to load all that fit, or `weights_parts`.

    Arms with different weight files are grouped by file, since the file is then a variable of the sweep.
    """
    models_by_digest: dict[str, dict[str, TrainConfig]] = {}  # each distinct model once
    digests = []
    for config in configs:
        needs_selection = config.model.weights is not None and config.model.weights_parts is None
        identity = resolve_model_identity(config) if needs_selection else {}
        digests.append(identity.get("weights", ""))
        if needs_selection:
            models_by_digest.setdefault(identity["weights"], {})[json.dumps(identity, sort_keys=True)] = (
                config
            )
    selections = {
        digest: _compare_in_subprocess(list(models.values()))
        for digest, models in models_by_digest.items()
        if len(models) > 1
    }
    return [selections.get(digest) for digest in digests]


def _compare_in_subprocess(configs: list[TrainConfig]) -> list[str] | None:
    """The comparison builds the models, and the supervisor never imports torch."""
    configure_worker_environment()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(compare_models, configs).result()


def compare_models(configs: Sequence[TrainConfig]) -> list[str] | None:
    """Return the modules with the layers that all `configs` share, or None if no other layer could load."""
    from pomona.models.weights.loading import read_weights

    source = str(configs[0].model.weights)
    tensor_names = read_weights(find_weights_file(source)).keys()
    models = [_collect_signatures(config) for config in configs]
    # By name alone: whether a shape fits may depend on the class count, which is not known yet.
    available = {
        layer: None
        for model in models
        for layer, signature in model.items()
        if tensor_names >= signature.shapes.keys()
    }
    shared = [layer for layer in available if _is_same_layer([model.get(layer) for model in models])]
    if not shared:
        raise InputError(
            f"The arms share no module of model.weights={source}, so loading it would favor some. "
            f"Give each arm its own weights, or load what fits each with model.weights_parts=[{ALL_MODULES}]."
        )
    return (
        find_covering_modules(shared, available.keys() - set(shared))
        if len(shared) < len(available)
        else None
    )


def _collect_signatures(config: TrainConfig) -> dict[str, LayerSignature]:
    from pomona.models.weights.loading import collect_layers, list_required_tensors

    with explain_model_errors():
        detector = build_detector(config, class_count=1, load_pretrained=False)
    modules = dict(detector.named_modules(remove_duplicate=False))
    return {
        layer: LayerSignature(
            [type(modules[prefix]) for prefix in list_name_prefixes(layer) if prefix in modules],
            {name: tuple(tensors[name].shape) for name in list_required_tensors(tensors)},
        )
        for layer, tensors in collect_layers(detector).items()
    }


def _is_same_layer(signatures: Sequence[LayerSignature | None]) -> bool:
    """Two necks may share a layer's name and shape by chance, so their types must be related too."""
    present = [signature for signature in signatures if signature]
    if len(present) < len(signatures) or any(signature.shapes != present[0].shapes for signature in present):
        return False
    types_by_depth = map(set, zip(*(signature.module_types for signature in present), strict=True))
    return all(any(all(issubclass(cls, base) for cls in types) for base in types) for types in types_by_depth)
