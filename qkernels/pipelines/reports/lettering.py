"""Users' text in pictures. Matplotlib's own font has no Chinese, for one, and draws a box instead."""

from functools import cache

from matplotlib import rc_context
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font

# Class names are text, even with dollar signs in them.
literal_text = rc_context({"text.parse_math": False})


@cache
def _family_with(letter: str) -> str | None:
    """The default font's family or another installed one, if any can draw the letter."""
    # Matplotlib's Last Resort font claims every letter, and is the one that draws the boxes.
    upright = {font.name for font in fontManager.ttflist if (font.style, font.weight) == ("normal", 400)}
    for family in [FontProperties().get_name(), *sorted(n for n in upright if "Last Resort" not in n)]:
        if get_font(findfont(FontProperties(family=[family]))).get_char_index(ord(letter)):
            return family
    return None


def families(text: str) -> list[str]:
    """The fonts that together draw the text, the default one first."""
    return list(dict.fromkeys(filter(None, map(_family_with, f"a{text}".replace("\n", "")))))


def legible(text: str) -> str:
    """A letter that no installed font has is written as its code, so that two names never look alike."""
    return "".join(c if c == "\n" or _family_with(c) else c.encode("unicode_escape").decode() for c in text)
