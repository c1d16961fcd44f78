"""Telling a misspelt name from another name, where nothing says for certain which names exist."""

from collections.abc import Iterable

# The last letters that make another word of a word: `item` and `items`, or `approve`, `approved` and `approver`.
_ENDINGS = frozenset("sdr")


def misspelt_from(word: str, known: Iterable[str]) -> str | None:
    """The known name that one slip of the hand would turn into `word`. This is far stricter than `suggest`."""
    return next((name for name in known if name != word and _is_slip(_folded(word), _folded(name))), None)


def _folded(name: str) -> str:
    return name.casefold().replace("_", "")


def _is_slip(first: str, second: str) -> bool:
    shorter, longer = sorted((first, second), key=len)
    if len(longer) - len(shorter) > 1 or len(longer) < 3:
        return False
    start = next((index for index, letter in enumerate(shorter) if letter != longer[index]), len(shorter))
    short, long = shorter[start:], longer[start:]
    # A digit or a first letter that differs is usually meant, as in `step1` and `step2`, or `lock` and `block`.
    if not long or (len(short) == len(long) and short == long[1::-1] + long[2:] and not long[:2].isdigit()):
        return True
    if start == 0 or long[0].isdigit() or short[:1].isdigit():
        return False
    if short == long[1:]:
        return len(longer) > 3 and (long not in _ENDINGS or shorter[-1] == long)
    # Short words often differ by one letter, as `count` and `court` do, and so do the ends of long ones.
    return short[1:] == long[1:] and len(longer) > 5 and len(long) > 1
