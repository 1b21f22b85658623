"""Keeps the images that a run in `model.weights` was trained or validated on out of the test split."""

import filecmp
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pomona.config.paths import find_weights_file
from pomona.config.schema import TrainConfig
from pomona.data.index import DatasetIndex, ImageRecord, decode_coco
from pomona.data.provenance import find_seen_images
from pomona.errors import InputError
from pomona.runs.run_directory import RunDirectory, read_json_record

KEEP_LEAKS_ADVICE = "dataset.keep_leaks=true keeps them, and the report states it"


def find_pretraining_run(config: TrainConfig) -> RunDirectory | None:
    """Return the run whose weights `config` starts from, if any. A copied file is matched under `output`."""
    if config.model.weights is None:
        return None
    file = find_weights_file(config.model.weights)
    stored_paths = sorted(Path(config.output).expanduser().glob("arms/*/seed*"))
    for run in map(RunDirectory, [file.parent.resolve(), file.resolve().parent, *stored_paths]):
        is_run = run.seen_images_file.exists() or run.truth_file.exists()
        if is_run and run.weights_file.is_file() and filecmp.cmp(run.weights_file, file, shallow=False):
            return run
    return None


def exclude_seen_images(dataset: DatasetIndex, configs: Sequence[TrainConfig]) -> DatasetIndex:
    """Return `dataset` without the test images that the weights of any of `configs` have seen.

    `configs` are all the arms on `dataset`, which must be scored on the same images.
    """
    keep_leaks, seen_images = configs[0].dataset.get("keep_leaks"), set[ImageRecord]()
    for run in filter(None, dict.fromkeys(map(find_pretraining_run, configs))):
        if run.seen_images_file.exists():
            seen_images.update(find_seen_images(run.seen_images_file, dataset, dataset.get_split("test")))
        elif uncertain_images := _find_possibly_seen_images(run, dataset):
            if not keep_leaks:
                raise InputError(
                    f"model.weights={run.path} may have been trained on {len(uncertain_images):,} test "
                    "images: it used this dataset with another split, and does not record its training "
                    f"images. Repeat that run's command and start from the new run; {KEEP_LEAKS_ADVICE}."
                )
            seen_images.update(uncertain_images)
    if not seen_images:
        return dataset
    test_images = dataset.get_split("test")
    cause = (
        f"{len(seen_images):,} of {len(test_images):,} test images were used to train the pretrained weights"
    )
    if not keep_leaks and not any(len(image.boxes) for image in test_images if image not in seen_images):
        raise InputError(
            f"{cause} (model.weights), so none is left to score. Add new images; {KEEP_LEAKS_ADVICE}."
        )
    caveat = f"{cause}, and {'are kept, which inflates the scores' if keep_leaks else 'are excluded'}."
    images = [image for image in dataset.images if keep_leaks or image not in seen_images]
    return replace(dataset, images=images, notes=[*dataset.notes, caveat], caveats=[*dataset.caveats, caveat])


def _find_possibly_seen_images(run: RunDirectory, dataset: DatasetIndex) -> list[ImageRecord]:
    """A run of version 0.1 records only its test split, whose images are recognized by their boxes."""

    def create_key(image: ImageRecord) -> object:
        boxes = sorted(image.boxes.round(1).tolist())
        return image.width, image.height, repr(boxes) if boxes else image.name.rpartition("/")[2]

    if not run.truth_file.exists():
        return []
    held_out = decode_coco(read_json_record(run.truth_file))[0]
    annotated_keys = {create_key(image) for image in held_out if len(image.boxes)}
    if annotated_keys.isdisjoint(map(create_key, dataset.images)):  # another dataset
        return []
    held_out_keys = set(map(create_key, held_out))
    return [image for image in dataset.get_split("test") if create_key(image) not in held_out_keys]
