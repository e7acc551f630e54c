"""Installed fonts that can spell class names."""

from collections.abc import Iterable

from matplotlib import font_manager


def fonts_for(names: Iterable[str]) -> list[font_manager.FontEntry]:
    """Matplotlib's own font, then any that add a missing character, such as a Chinese one."""
    missing, chosen = set(map(ord, "".join(names))), list[font_manager.FontEntry]()
    upright = [font for font in font_manager.fontManager.ttflist if font.style == "normal" and font.weight == 400]
    for font in sorted(upright, key=lambda font: (font.name != "DejaVu Sans", font.name.startswith("Last Resort"))):
        known = missing & font_manager.get_font(font.fname).get_charmap().keys()
        if known or not chosen:
            chosen.append(font)
        if not (missing := missing - known):
            break
    return chosen
