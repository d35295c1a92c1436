"""Small cuts drawn with Pillow, whose true colours are known."""

import numpy as np
from PIL import Image, ImageDraw

PAPER, BLACK, RED = (255, 255, 255, 0), (0, 0, 0, 255), (255, 0, 0, 255)
WHITE, SKIN, COAT = (255, 255, 255, 255), (240, 200, 160, 255), (40, 120, 90, 255)
SHADE, EYE = (20, 80, 70, 255), (90, 90, 200, 255)
SIZE = (160, 120)


def figure(x=20, y=14, coat=COAT, eye=EYE, line=BLACK):
    """Lines and cel of a head with an eye, on a coat whose shade is marked by a red line."""
    pictures = []
    for is_painted in (False, True):
        image = Image.new("RGBA", SIZE, PAPER)
        pen = ImageDraw.Draw(image)
        fill = (lambda colour: colour) if is_painted else (lambda colour: PAPER)
        pen.rectangle((x, y + 40, x + 60, y + 90), fill(coat))
        pen.rectangle((x + 42, y + 40, x + 60, y + 90), fill(SHADE))
        pen.rectangle((x + 42, y + 40, x + 44, y + 90), SHADE if is_painted else RED)
        pen.rectangle((x, y + 40, x + 60, y + 90), None, line, 2)
        pen.ellipse((x + 8, y, x + 52, y + 46), fill(SKIN), line, 2)
        pen.ellipse((x + 16, y + 12, x + 30, y + 26), fill(eye), line, 2)
        pictures.append(np.array(image))
    return pictures


def walk(n, step=9, **look):
    """(lines, cels) of the figure moving to the right."""
    return np.stack([figure(12 + step * k, 14 + k % 2 * 3, **look) for k in range(n)], axis=1)


def on_white(rgba):
    cover = rgba[..., 3:] / 255
    return np.rint(rgba[..., :3] * cover + 255 * (1 - cover)).astype(np.uint8)
