"""Draws a captured terminal screen as a picture. Needs the font DejaVu Sans Mono."""

from PIL import Image, ImageDraw, ImageFont
from rich.cells import cell_len
from rich.console import Console
from rich.style import Style
from rich.text import Text

Colour = tuple[int, int, int]

DARK: tuple[Colour, Colour] = (222, 226, 232), (18, 20, 26)
LIGHT: tuple[Colour, Colour] = (30, 30, 30), (255, 255, 255)
_CELL_WIDTH, _CELL_HEIGHT, _FONT_SIZE, _MARGIN = 12, 24, 20, 12
_BLOCKS = "▁▂▃▄▅▆▇█"


def draw_screen(captured: str, width: int, theme: tuple[Colour, Colour] = DARK) -> Image.Image:
    fonts = [ImageFont.truetype(f"DejaVuSansMono{weight}.ttf", _FONT_SIZE) for weight in ("", "-Bold")]
    lines, console = Text.from_ansi(captured.removesuffix("\n")).split(allow_blank=True), Console()
    size = width * _CELL_WIDTH + 2 * _MARGIN, len(lines) * _CELL_HEIGHT + 2 * _MARGIN
    image = Image.new("RGB", size, theme[1])
    pen = ImageDraw.Draw(image)
    for row, line in enumerate(lines):
        x, y = _MARGIN, _MARGIN + row * _CELL_HEIGHT
        for segment in line.render(console):
            style = segment.style or Style()
            ink, paper = _colours(style, theme)
            for char in segment.text:
                right, bottom = x + cell_len(char) * _CELL_WIDTH, y + _CELL_HEIGHT
                pen.rectangle((x, y, max(right - 1, x), bottom - 1), paper)
                if char in _BLOCKS:  # terminals draw these themselves, so that they join
                    pen.rectangle(
                        (x, bottom - (_BLOCKS.index(char) + 1) * _CELL_HEIGHT // 8, right - 1, bottom - 1), ink
                    )
                elif ink != paper:
                    pen.text((x, y), char, ink, fonts[bool(style.bold)])
                x = right
    return image


def _colours(style: Style, theme: tuple[Colour, Colour]) -> tuple[Colour, Colour]:
    ink, paper = (
        default if colour is None or colour.is_default else tuple(colour.get_truecolor())
        for colour, default in zip((style.color, style.bgcolor), theme, strict=True)
    )
    if style.dim:
        ink = tuple(round(0.55 * front + 0.45 * back) for front, back in zip(ink, paper, strict=True))
    return (paper, ink) if style.reverse else (ink, paper)
