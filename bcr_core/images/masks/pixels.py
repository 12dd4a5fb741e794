"""Separate the marked pixels of a mask image from its background, soft edges and compression noise."""

import math

import numpy as np

from bcr_core.errors import InputError

MASK_HINT = "mark the object in white on black"
MAX_BLACK_LEVEL = 40  # of 255, in every channel
COLOR_TOLERANCE = 24  # channel difference, of 255, within which two colours count as equal
MIN_BACKGROUND_BORDER_FRACTION = 2 / 3
MAX_MIDTONE_FRACTION = 0.4  # an image with more midtone pixels is a photo
MIN_FLAT_FRACTION = 0.8  # fraction of the faint pixels that equal their neighbours in a label map
MAX_SPARSE_LEVEL_COUNT = 8  # a lossless image with at most this many levels is a label map
MIN_LOSSY_CONTRAST = 16  # of 255; quantisation can erase a region of lower contrast
RINGING_RADIUS = 16  # pixels: one JPEG macroblock
MAX_RINGING = 0.3  # amplitude of single pixels, relative to the edge that causes it
MAX_SOLID_RINGING = 0.05  # the same for a whole square of radius SOLID_RADIUS
SOLID_RADIUS = 2
MAX_PREDICTION_DRIFT = 3  # of 255: WebP, HEIF and AVIF shift flat blocks far from any edge
MIN_OUTLIER_CONTRAST = 0.03  # relative to the brightest region


def find_marked_pixels(channels: np.ndarray, name: str, lossy_format: str | None = None) -> np.ndarray:
    """Return bool [height, width] for `channels` [height, width(, 3 or 4)]. `name` starts each error message."""
    if channels.ndim == 3 and channels.shape[2] == 4:
        alpha = channels[..., 3]
        if alpha.min() == alpha.max() > 0:
            channels = channels[..., :3]
        elif alpha.min() <= alpha.max() / 2:
            channels, lossy_format = alpha, None
    contrast = _compute_contrast(channels, name)
    peak = float(contrast.max())
    if peak == 0:
        return np.full(contrast.shape, channels.any())
    if lossy_format and peak < MIN_LOSSY_CONTRAST:
        raise InputError(
            f"{name} is a {lossy_format} file whose levels differ by at most {peak:g} of 255, so compression may have "
            "erased regions; export it as PNG."
        )
    if not lossy_format and _is_label_map(contrast):
        return contrast > 0
    if ((contrast > 0.1 * peak) & (contrast < 0.75 * peak) & ~_is_flat(contrast)).mean() > MAX_MIDTONE_FRACTION:
        raise InputError(f"{name} looks like a photo; {MASK_HINT}.")
    return _threshold_regions(contrast, lossy_format)


def is_inverted(marked: np.ndarray) -> bool:
    """Return whether bool [height, width] marks the image border as a background would."""
    border_fraction = _get_border(marked).mean()
    has_all_corners = marked[[0, 0, -1, -1], [0, -1, 0, -1]].all()
    is_majority = border_fraction > 0.5 and marked.mean() > 0.5
    return bool(has_all_corners or is_majority or border_fraction > MIN_BACKGROUND_BORDER_FRACTION)


def _get_border(array: np.ndarray) -> np.ndarray:
    return np.concatenate([array[0], array[-1], array[:, 0], array[:, -1]])


def _compute_contrast(channels: np.ndarray, name: str) -> np.ndarray:
    """Return float32 [height, width]: the largest channel difference from the background colour."""
    if channels.ndim == 2:
        return channels.astype(np.float32) - np.float32(channels.min())
    background = _find_background_color(channels, name).astype(np.float32)
    contrast = np.zeros(channels.shape[:2], np.float32)
    for index, level in enumerate(background):
        np.maximum(contrast, np.abs(channels[..., index].astype(np.float32) - level), out=contrast)
    return contrast


def _find_background_color(channels: np.ndarray, name: str) -> np.ndarray:
    """Return the darkest colour if the image is grey or contains black, and otherwise the border's colour."""
    planes = [channels[..., index] for index in range(3)]
    brightest, darkest = np.maximum.reduce(planes), np.minimum.reduce(planes)
    is_gray = (brightest.astype(np.float32) - darkest).max() <= COLOR_TOLERANCE
    border = _get_border(channels).astype(np.float32)
    color = np.median(border, axis=0)
    if is_gray or brightest.min() <= MAX_BLACK_LEVEL:
        darkest_color = channels[np.unravel_index(brightest.argmin(), brightest.shape)]
        return np.concatenate([darkest_color[:3], color[3:]])
    border_fraction = (np.abs(border - color).max(1) <= COLOR_TOLERANCE).mean()
    # White inside a coloured border is either the object or the background.
    is_ambiguous = color[:3].min() < 255 - COLOR_TOLERANCE <= darkest.max()
    if border_fraction < MIN_BACKGROUND_BORDER_FRACTION or is_ambiguous:
        raise InputError(f"{name} looks like a photo, or has no clear background colour; {MASK_HINT}.")
    return color


def _is_flat(contrast: np.ndarray) -> np.ndarray:
    """Return bool [height, width]: True where a pixel equals its right and lower neighbours."""
    padded = np.pad(contrast, (0, 1), mode="edge")
    return (contrast == padded[1:, :-1]) & (contrast == padded[:-1, 1:])


def _is_label_map(contrast: np.ndarray) -> bool:
    """Return whether the faint levels are labels, as opposed to noise or soft edges."""
    is_faint = (contrast > 0) & (contrast <= contrast.max() / 2)
    if len(np.unique(contrast[is_faint])) <= MAX_SPARSE_LEVEL_COUNT:
        return True
    is_flat = _is_flat(contrast)
    has_flat_background = is_flat[contrast == 0].mean() > 0.5  # otherwise the minimum is an edge's undershoot
    return bool(has_flat_background and is_flat[is_faint].mean() > MIN_FLAT_FRACTION)


def _dilate_array(array: np.ndarray, radius: int) -> np.ndarray:
    import cv2

    return cv2.dilate(array, np.ones((2 * radius + 1, 2 * radius + 1), np.uint8))


def _erode_array(array: np.ndarray, radius: int) -> np.ndarray:
    return -_dilate_array(-array, radius)


def _threshold_regions(contrast: np.ndarray, lossy_format: str | None) -> np.ndarray:
    """Return bool [height, width]: each region cut at half of its own level, however faint that is."""
    contrast, is_signal = _remove_noise(contrast, lossy_format)
    radius = _estimate_edge_width(contrast)
    local_peak = _dilate_array(contrast, radius)
    region_level = np.where(is_signal & (contrast > local_peak / 2), local_peak, np.float32(np.inf))
    _add_isolated_peaks(region_level, contrast, is_signal)
    # A faint region extends into the soft edge of a brighter neighbour.
    marked = contrast > _erode_array(region_level, radius) / 2
    return marked | (is_signal & _find_edge_outliers(contrast, marked, radius))


def _find_edge_outliers(contrast: np.ndarray, marked: np.ndarray, radius: int) -> np.ndarray:
    """Return bool [height, width]: faint regions inside a soft edge, which exceed its median at their distance."""
    import cv2

    distances = cv2.distanceTransform((~marked).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE).round()
    is_edge = ~marked & (distances <= radius)
    levels, distances = contrast[is_edge], distances[is_edge].astype(int)
    medians = np.zeros(radius + 1)
    for distance in np.unique(distances):
        medians[distance] = np.median(levels[distances == distance])
    is_outlier = np.zeros_like(marked)
    is_outlier[is_edge] = levels > 1.25 * medians[distances] + MIN_OUTLIER_CONTRAST * contrast.max()
    return is_outlier


def _remove_noise(contrast: np.ndarray, lossy_format: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Return `contrast` less the background's offset, and bool [height, width]: True where it exceeds the noise."""
    import cv2

    peak = float(contrast.max())
    local_mean = cv2.blur(contrast, (9, 9))
    offset, upper = np.percentile(contrast[local_mean <= local_mean.min() + 0.02 * peak], [50, 75])
    contrast = np.maximum(contrast - np.float32(offset), 0)
    drift = 0 if lossy_format in (None, "JPEG", "MPO") else MAX_PREDICTION_DRIFT
    noise = max(4 * float(upper - offset), peak / 512, drift)
    edge_level = _dilate_array(contrast, RINGING_RADIUS)
    solid_level = _dilate_array(_erode_array(contrast, SOLID_RADIUS), SOLID_RADIUS)
    is_solid = solid_level > noise + bool(lossy_format) * MAX_SOLID_RINGING * edge_level
    is_strong = contrast > np.maximum(MAX_RINGING * edge_level, noise + MAX_SOLID_RINGING * peak)
    return contrast, is_solid | is_strong


def _estimate_edge_width(contrast: np.ndarray) -> int:
    """Return the distance in pixels over which the brightest region fades to the background."""
    peak = float(contrast.max())
    upper, lower = _dilate_array(contrast, 1), _erode_array(contrast, 1)
    slopes = (upper - lower)[(upper > peak / 2) & (lower <= peak / 2)] / 2
    return min(math.ceil(1.25 * peak / np.median(slopes)), min(contrast.shape) // 4) if slopes.size else 1


def _add_isolated_peaks(region_level: np.ndarray, contrast: np.ndarray, is_signal: np.ndarray) -> None:
    """Set `region_level` in each connected component, at any threshold, that contains no region yet."""
    import cv2

    for threshold in contrast.max() * 0.5 ** np.arange(1, 9.5, 0.5):
        count, labels = cv2.connectedComponents((contrast > threshold).astype(np.uint8))
        is_new = np.zeros(count, bool)
        is_new[labels[is_signal]] = True
        is_new[labels[np.isfinite(region_level)]] = False
        is_new[0] = False
        if is_new.any():
            region_level[is_new[labels] & is_signal] = threshold * math.sqrt(2)
