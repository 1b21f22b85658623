"""Finds images that share a source image: duplicates, augmented copies and tiles.

Duplicates (copied, recompressed, resized, brightened, flipped or rotated) are found by their pixels. Sorting
by random projections proposes a few candidates per image, so the cost is not quadratic in the image count.
A pair must then agree in every cell, first of the thumbnails and then of a finer grid: one fruit that
differs distinguishes two images.

A name cannot distinguish tile 3 of `tree7` from photo 3 of `tree7`, so a sample of neighbors is decoded to
test whether their edges match.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import compress, islice, pairwise
from pathlib import Path
from statistics import median

import cv2
import numpy as np

from pomona.data.images import ImageError, decode_image, read_image_bytes
from pomona.data.indexing.metadata import THUMBNAIL_SIZE, ImageMetadata, resize_to_square
from pomona.data.paths import SPLIT_AFFIX, get_directory, get_file_name, get_stem, get_subset
from pomona.runtime import map_in_threads

_HASH_COUNT, _HASH_BITS, _SORT_WINDOW, _MAX_CANDIDATES = 12, 30, 2, 4
_MAX_DISTANCE = 0.2  # between descriptors, which have unit length
_FINE_GRID_SIZE = 48
_MAX_COARSE_ERROR, _MAX_FINE_ERROR = 20, 32  # in any one cell, out of 255
_MAX_RMS_ERROR = 0.15  # as a fraction of the image's contrast
_MAX_TILE_SIZE, _MAX_TILE_INDICES, _SAMPLE_PAIR_COUNT = 2048, 5, 12

_ROBOFLOW_SUFFIX = re.compile(r"(?:[_-](?:jpe?g|png|bmp|webp|tiff?))*\.rf\.[0-9a-z]{16,}$", re.IGNORECASE)
_AUGMENTATION_SUFFIX = re.compile(
    r"(?:[_ -]+(?:aug(?:mented)?|[hv]?flip(?:ped)?|mirror(?:ed)?|rot(?:ated?)?|noise|blur(?:red)?"
    r"|bright(?:er|ness)?|dark(?:er)?|contrast|copy|副本)(?:[_-]?\d+)?)+$",
    re.IGNORECASE,
)
_TILE_INDEX = re.compile(r"(.*[^_ -])[_ -]+(?:(?:tile|crop|patch|slice|row|col|[rcxy])[_-]?)?(\d{1,5})", re.I)

type TileSet = dict[tuple[int, ...], str]  # the image names of one source image, by their trailing indices
type TileName = tuple[str, tuple[int, ...]]  # a prefix and the trailing indices


def find_components(edges: list[tuple[str, str]]) -> dict[str, str]:
    """Map each node of `edges` to the representative of its connected component.

    A merge keeps the representative of the edge's first node. It can become a group id, so it must not
    depend on the root that DisjointSet selects.
    """
    centers = {second: first for first, second in edges}
    if len({first for first, _ in edges} - centers.keys()) == len(edges):
        # Every component is a star, as tiles around their source are. This avoids importing SciPy.
        return centers | {first: centers[second] for first, second in edges}
    from scipy.cluster.hierarchy import DisjointSet

    components = DisjointSet(node for edge in edges for node in edge)
    representatives = {node: node for node in components}  # valid for the roots
    for first, second in edges:
        representative = representatives[components[first]]
        components.merge(first, second)
        representatives[components[first]] = representative
    return {node: representatives[components[node]] for node in components}


def find_duplicate_pairs(root: Path, metadata: Mapping[str, ImageMetadata]) -> list[tuple[str, str]]:
    """Return enough pairs of names from `metadata` to connect every set of duplicates."""
    by_digest = {image.digest: name for name, image in reversed(list(metadata.items()))}  # the first of each
    exact = [(by_digest[image.digest], name) for name, image in metadata.items()]
    names = [by_digest[digest] for digest in sorted(by_digest)]  # so that renaming files has no effect
    thumbnails = [metadata[name].thumbnail for name in names]
    candidates = [
        (names[first], names[second])
        for first, second in _propose_candidates(thumbnails)
        if _are_similar(thumbnails[first], thumbnails[second], _MAX_COARSE_ERROR)
    ]

    @lru_cache(maxsize=10_000)
    def load_fine_grid(name: str) -> np.ndarray:
        pixels = decode_image(read_image_bytes(root / name), 5 * _FINE_GRID_SIZE).pixels
        return resize_to_square(pixels, _FINE_GRID_SIZE)

    def verify_pair(pair: tuple[str, str]) -> bool:
        short_side = min(min(metadata[name].width, metadata[name].height) for name in pair)
        # A cell must be large enough to average out JPEG noise.
        size = max(THUMBNAIL_SIZE, min(_FINE_GRID_SIZE, short_side // 3))
        try:
            first, second = (resize_to_square(load_fine_grid(name), size) for name in pair)
        except ImageError:
            return False
        return _are_similar(first, second, _MAX_FINE_ERROR)

    return [
        *((first, second) for first, second in exact if first != second),
        *compress(candidates, map_in_threads(verify_pair, candidates)),
    ]


def _compute_descriptors(thumbnails: list[np.ndarray]) -> np.ndarray:
    """Return (n, 64) low-frequency DCT magnitudes, invariant to flips, 90° rotations and brightness."""
    phases = np.pi * np.arange(8)[:, None] * (np.arange(THUMBNAIL_SIZE) + 0.5) / THUMBNAIL_SIZE
    basis = np.cos(phases).astype(np.float32)
    gray = np.array([thumbnail.sum(axis=2, dtype=np.float32) for thumbnail in thumbnails])
    spectra = np.abs(basis @ (gray - gray.mean(axis=(1, 2), keepdims=True)) @ basis.T)
    transposed = spectra.transpose(0, 2, 1)
    larger, smaller = np.maximum(spectra, transposed), np.minimum(spectra, transposed)
    descriptors = np.where(np.tri(8, dtype=bool), larger, smaller).reshape(len(gray), -1)
    return descriptors / (np.linalg.norm(descriptors, axis=1, keepdims=True) + 1e-6)


def _propose_candidates(thumbnails: list[np.ndarray]) -> list[list[int]]:
    """Return index pairs whose descriptors are close, and adjacent in the order of some random hash."""
    if len(thumbnails) < 2:
        return []
    descriptors = _compute_descriptors(thumbnails)
    centered = descriptors - descriptors.mean(axis=0)
    rng = np.random.RandomState(0)  # the only generator whose stream NumPy never changes
    close_pairs, distances = [], []
    for _ in range(_HASH_COUNT):
        bits = centered @ rng.standard_normal((descriptors.shape[1], _HASH_BITS)).astype(np.float32) > 0
        order = np.argsort(bits @ (1 << np.arange(_HASH_BITS)), kind="stable")
        ordered = descriptors[order]
        for step in range(1, _SORT_WINDOW + 1):
            distance = np.linalg.norm(ordered[:-step] - ordered[step:], axis=1)
            is_close = distance < _MAX_DISTANCE
            close_pairs.append(np.sort(np.column_stack([order[:-step], order[step:]])[is_close], axis=1))
            distances.append(distance[is_close])
    pairs, first_indices = np.unique(np.concatenate(close_pairs), axis=0, return_index=True)
    pairs = pairs[np.lexsort((np.concatenate(distances)[first_indices], pairs[:, 0]))]
    rank = np.arange(len(pairs)) - np.searchsorted(pairs[:, 0], pairs[:, 0])
    return pairs[rank < _MAX_CANDIDATES].tolist()


def _are_similar(first: np.ndarray, second: np.ndarray, max_error: float) -> bool:
    """Return whether some flip or rotation of `second`, matched in brightness and contrast, is `first`."""
    query, reference = (
        image.astype(np.float32) - image.mean(axis=(0, 1), dtype=np.float32) for image in (first, second)
    )
    contrast, other_contrast = float(query.std()), float(reference.std())
    if min(contrast, other_contrast) < max(1, max(contrast, other_contrast) / 2):
        return False
    views = np.array(
        [
            view[::y, ::x]
            for view in (reference, reference.transpose(1, 0, 2))
            for y in (1, -1)
            for x in (1, -1)
        ]
    )
    errors = np.abs(views * (contrast / other_contrast) - query).reshape(8, -1)
    rms_errors = np.sqrt((errors**2).mean(axis=1))
    return bool(((errors.max(axis=1) <= max_error) & (rms_errors <= _MAX_RMS_ERROR * contrast)).any())


def get_source_name(name: str) -> str:
    """Return a name for an image that is the same in every layout: its subset and stem, without a hash."""
    subset = SPLIT_AFFIX.sub("", get_subset(get_directory(name)))
    return f"{subset}/{_ROBOFLOW_SUFFIX.sub('', get_stem(name))}".lstrip("/")


def find_augmented_copies(names: Iterable[str]) -> dict[str, str]:
    """Return the source name of each image in `names` that is named as an augmented copy, or has one."""
    sources = {name: get_source_name(name) for name in names}
    originals = {source: name for name, source in sources.items()}
    copies = {name: source for name, source in sources.items() if _ROBOFLOW_SUFFIX.search(get_stem(name))}
    sources_by_stem: dict[str, list[str]] = defaultdict(list)
    for source in originals:
        sources_by_stem[get_file_name(source)].append(source)
    for name, source in sources.items():
        if (stripped := _AUGMENTATION_SUFFIX.sub("", source)) != source:
            # Augmented copies are often saved to a separate directory.
            matches = [stripped] if stripped in originals else sources_by_stem[get_file_name(stripped)]
            if len(matches) == 1:
                copies[name] = copies[originals[matches[0]]] = matches[0]
    return copies


def find_tiles(root: Path, metadata: Mapping[str, ImageMetadata]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the source names of the tiles whose edges match, and of the images only named like tiles."""
    confirmed: dict[str, str] = {}
    suspected: dict[str, str] = {}
    names = [name for name, image in metadata.items() if max(image.width, image.height) <= _MAX_TILE_SIZE]
    parsed: dict[str, TileName] = {name: (get_source_name(name), ()) for name in names}
    for depth in range(_MAX_TILE_INDICES):  # `a_3`, then `a_1_2`, and so on: the largest matching set wins
        matches = ((name, _TILE_INDEX.fullmatch(prefix), tail) for name, (prefix, tail) in parsed.items())
        parsed = {name: (match[1], (int(match[2]), *tail)) for name, match, tail in matches if match}
        sources = _disambiguate_prefixes(parsed)
        schemes: dict[str, dict[str, TileSet]] = defaultdict(lambda: defaultdict(dict))
        for name, source in sources.items():
            schemes[_get_naming_scheme(source)][source][parsed[name][1]] = name
        matching = {scheme for scheme, tile_sets in schemes.items() if _have_matching_edges(root, tile_sets)}
        plausible = {scheme for scheme in schemes if depth < 2 and _have_tile_names(schemes[scheme])}
        for name, source in sources.items():
            if (scheme := _get_naming_scheme(source)) in matching:
                confirmed[name] = source
            elif scheme in plausible:
                suspected[name] = source
    return confirmed, {name: source for name, source in suspected.items() if name not in confirmed}


def _disambiguate_prefixes(parsed: Mapping[str, TileName]) -> dict[str, str]:
    """Return each image's source name. If two directories have a tile `a_1`, each has its own source `a`."""
    directories = {tile: get_directory(name) for name, tile in parsed.items()}
    reused = {tile[0] for name, tile in parsed.items() if directories[tile] != get_directory(name)}
    return {
        name: f"{get_directory(name)}/{prefix}" if prefix in reused else prefix
        for name, (prefix, _) in parsed.items()
    }


def _get_naming_scheme(source: str) -> str:
    """Return the pattern of alphabetic and other tokens in `source`: `a_0` for `DSC_0276`."""
    return re.sub(r"[^\W_]+", lambda token: "a" if token[0].isalpha() else "0", get_file_name(source))


def _have_tile_names(tile_sets: Mapping[str, TileSet]) -> bool:
    numbered = [tiles for source, tiles in tile_sets.items() if len(tiles) > 1 and re.search(r"\d", source)]
    return (
        len(numbered) >= 5
        and median(min(tiles)[0] for tiles in numbered) <= 1
        and max(map(len, numbered)) <= 100
    )


def _pair_neighbors(tiles: TileSet) -> Iterator[tuple[str, str]]:
    by_first_index = {indices[0]: tiles[indices] for indices in sorted(tiles, reverse=True)}
    return pairwise(by_first_index[index] for index in sorted(by_first_index))


def _have_matching_edges(root: Path, tile_sets: Mapping[str, TileSet]) -> bool:
    pairs_per_set = max(2, _SAMPLE_PAIR_COUNT // len(tile_sets))
    pairs = (pair for tiles in tile_sets.values() for pair in islice(_pair_neighbors(tiles), pairs_per_set))
    results = [
        _are_adjacent(root / first, root / second) for first, second in islice(pairs, _SAMPLE_PAIR_COUNT)
    ]
    return sum(results) >= max(2, len(results) / 4)


def _are_adjacent(*pair: Path) -> bool:
    try:
        first, second = (decode_image(read_image_bytes(path), _MAX_TILE_SIZE).pixels[..., 1] for path in pair)
    except ImageError:
        return False
    return _contains_edge(first, second) or _contains_edge(first.T, second.T)


def _contains_edge(left: np.ndarray, right: np.ndarray) -> bool:
    """Return whether the first column of `right` occurs in `left`, other than as its first column."""
    if len(left) != len(right) or min(left.shape) < 48:
        return False
    # Reversed columns measure the correlation by chance, which is high in a smooth image.
    controls = right[::-1, :: max(1, right.shape[1] // 8)]
    correlation = _apply_high_pass(np.hstack([right[:, :1], controls])).T @ _apply_high_pass(left)
    best_column, edge = int(correlation[0].argmax()), right[:, 0].astype(np.float32)
    return bool(
        correlation[0, 0] < 0.5
        and 1 - correlation[0, best_column] < 0.45 * (1 - correlation[1:].max())
        and np.abs(edge - left[:, best_column]).mean() < 0.6 * edge.std()
    )


def _apply_high_pass(columns: np.ndarray) -> np.ndarray:
    """Return the `columns` without their low frequencies, each scaled to unit length."""
    columns = np.ascontiguousarray(columns, np.float32)
    residual = columns - cv2.blur(columns, (1, 15))
    return residual / (np.linalg.norm(residual, axis=0) + 1e-6)
