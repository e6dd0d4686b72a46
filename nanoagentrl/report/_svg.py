"""Makes an SVG image from matplotlib small enough to be kept in a repository."""

import re


def shrink(image: str) -> str:
    """The same picture, to a tenth of a point."""
    image = re.sub(r"\s*\n\s*", " ", image).replace("> <", "><")
    image = re.sub(r'<g id="[^"]*"', "<g", image)  # nothing refers to a group
    image = re.sub(r' transform="rotate\(-0 [^"]*"', "", image)
    image = re.sub(r' (d|x|y)="[^"]*"', _round_coordinates, image)
    return _share_styles(image) + "\n"


def _round_coordinates(attribute: re.Match[str]) -> str:
    rounded = re.sub(r"\d+\.\d+", lambda number: f"{float(number[0]):.1f}".removesuffix(".0"), attribute[0])
    return rounded.replace(" L ", " ")  # in a path, a point without a letter continues the line


def _share_styles(image: str) -> str:
    """matplotlib spells out the style of every tick and label. This gives each style a class."""
    styles = list(dict.fromkeys(re.findall(r' style="([^"]*)"', image)))
    image = re.sub(r' style="([^"]*)"', lambda style: f' class="s{styles.index(style[1])}"', image)
    rules = "".join(f".s{number}{{{style}}}" for number, style in enumerate(styles))
    return image.replace("</style>", rules + "</style>", 1)
