"""Small labelled pictures as RGB arrays, drawn with Pillow, which TensorBoard brings."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_SIDE = 320
_LEFT, _TOP, _RIGHT, _BOTTOM = 70, 36, 30, 56
# TensorBoard shows pictures at half this size, so lines and letters are twice as heavy as usual.
_FONT = 22
_THUMBNAIL, _EXAMPLES, _GALLERY_ROWS = 48, 3, 20
_WHITE, _BLUE, _GREY = (255, 255, 255), (13, 71, 161), (70, 70, 70)


def heat_map(probabilities: np.ndarray, rows: str, columns: str, ids: np.ndarray) -> np.ndarray:
    """Draw a matrix from white (0) to blue (1), with the group ``ids`` under its columns."""
    # The square root keeps small probabilities visible.
    shade = np.sqrt(np.clip(np.nan_to_num(probabilities), 0, 1))[..., None]
    pixels = np.rint(255 + shade * (np.array(_BLUE) - 255)).astype(np.uint8)
    cells = Image.fromarray(pixels)
    resampling = Image.Resampling.BOX if max(cells.size) > _SIDE else Image.Resampling.NEAREST
    image, draw = _canvas(rows, columns, cells.resize((_SIDE, _SIDE), resampling))
    for column in range(0, len(ids), -(-len(ids) // 10)):
        middle, name = (column + 0.5) * _SIDE / len(ids), str(ids[column])
        draw.text((_LEFT + middle, _TOP + _SIDE + 6), name, _GREY, anchor="mt")
    return np.array(image)


def gallery(pictures: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Draw a row for each group, with its id and the first few of its ``[k, h, w, 3]`` pictures."""
    height, width = pictures.shape[1:3]
    zoom = max(min(_THUMBNAIL // height, 4 * _THUMBNAIL // width), 1)
    height, width = max(zoom * height, _FONT), zoom * width
    groups = np.unique(ids)
    n_columns = -(-len(groups) // _GALLERY_ROWS)
    span = _LEFT + _EXAMPLES * (width + 4)
    size = n_columns * span, min(len(groups), _GALLERY_ROWS) * (height + 4)
    draw = ImageDraw.Draw(image := Image.new("RGB", size, _WHITE))
    draw.font = ImageFont.load_default(_FONT)
    for place, group in enumerate(groups):
        x, y = place // _GALLERY_ROWS * span + _LEFT, place % _GALLERY_ROWS * (height + 4)
        draw.text((x - 8, y + height / 2), str(group), _GREY, anchor="rm")
        for i, pixels in enumerate(pictures[ids == group][:_EXAMPLES]):
            tile = Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST)
            image.paste(tile, (x + i * (width + 4), y))
    return np.array(image)


def information_curve(
    information: np.ndarray, distortion: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Draw distortion against information, with the group count beside some of the points."""
    image, draw = _canvas("distortion, by group count", "information (nats)")
    known = np.isfinite(information) & np.isfinite(distortion)
    order = np.flatnonzero(known)[np.argsort(information[known])]
    width, height = (1.1 * axis[order].max(initial=0) or 1.0 for axis in (information, distortion))
    for share in (0, 0.5, 1):
        x, y = _LEFT + share * _SIDE, _TOP + (1 - share) * _SIDE
        draw.text((x, _TOP + _SIDE + 6), f"{share * width:.2g}", _GREY, anchor="mt")
        draw.text((_LEFT - 6, y), f"{share * height:.2g}", _GREY, anchor="rm")
    points = [
        (_LEFT + _SIDE * information[i] / width, _TOP + _SIDE * (1 - distortion[i] / height))
        for i in order
    ]
    draw.line(points, _BLUE, width=4)
    labelled = -np.inf
    for (x, y), count in zip(points, groups[order], strict=True):
        draw.ellipse((x - 6, y - 6, x + 6, y + 6), _BLUE)
        if x - labelled > 32:
            draw.text((x + 8, y - 6), f"{count:.0f}", _GREY, anchor="lb")
            labelled = x
    return np.array(image)


def _canvas(
    vertical: str, horizontal: str, contents: Image.Image | None = None
) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    """Return a frame around ``contents``, with its axes named."""
    image = Image.new("RGB", (_LEFT + _SIDE + _RIGHT, _TOP + _SIDE + _BOTTOM), _WHITE)
    if contents is not None:
        image.paste(contents, (_LEFT, _TOP))
    draw = ImageDraw.Draw(image)
    draw.font = ImageFont.load_default(_FONT)
    draw.rectangle((_LEFT - 3, _TOP - 3, _LEFT + _SIDE + 2, _TOP + _SIDE + 2), None, _GREY, 3)
    draw.text((_LEFT, 2), vertical, _GREY)
    draw.text((_LEFT + _SIDE / 2, _TOP + _SIDE + 30), horizontal, _GREY, anchor="mt")
    return image, draw
