"""A large context, kept as pages of its JSON text, so that a change writes only the pages that it touches.

The pages in the order of their numbers make the whole text, which the SQL view relies on. The row has a digest of them.
"""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any, NamedTuple

from perdure.chart.data import loads
from perdure.engine.instance.pages import REFERS, Cached, Pages
from perdure.engine.store.schema import CONTEXT_PAGES

MAX_IN_ROW = 32_000
_CHUNK = 32_000
# How far ahead in the new text an old chunk is looked for.
_REACH = 2 << 20
_END = 1 << 62
# Text is mostly added at the end of a stretch, so new chunks leave most of the free numbers after them.
_SPARE_NUMBERS = 64


class Context(NamedTuple):
    value: dict[str, Any]
    size: int
    # By its number, the text of each page.
    chunks: dict[int, str]


def read(pages: Pages) -> Context:
    id, name = pages.row.id, pages.row.context
    found = pages.cache.get(id, CONTEXT_PAGES)
    if found is not None and found.name == name:
        return _kept(pages, name, found.value)
    chunks, first = dict[int, str](), 0
    while page := pages.session.pages(id, CONTEXT_PAGES, first, _END):
        chunks.update((number, body[1:]) for number, body in page)
        first = page[-1][0] + 1
    text = "".join(chunks.values())
    if _name_of(chunks, text) != name:
        raise pages.missing(CONTEXT_PAGES)
    pages.budget.bytes_left -= len(text)
    return _kept(pages, name, Context(loads(text), len(text), chunks))


def write(pages: Pages, value: dict[str, Any], text: str) -> str:
    """The row's `context` for a context that has this text."""
    old = read(pages).chunks if pages.row.context[:1] == REFERS else {}
    if len(text) <= MAX_IN_ROW and not old:
        return text
    if len(text) <= MAX_IN_ROW or text == "".join(old.values()):
        new = old if len(text) > MAX_IN_ROW else {}
    else:
        new = _chunks(text, old) or _chunks(text, {})
    for number in old.keys() - new.keys():
        pages.remove(CONTEXT_PAGES, number)
    for number, chunk in new.items():
        if old.get(number) != chunk:
            pages.write(CONTEXT_PAGES, number, " " + chunk)  # The space keeps it from looking encrypted.
    if not new:
        return text
    _kept(pages, name := _name_of(new, text), Context(value, len(text), new))
    return name


def _kept(pages: Pages, name: str, context: Context) -> Context:
    pages.cache.put(pages.row.id, CONTEXT_PAGES, Cached(name, context, 2 * context.size))
    return context


def _name_of(chunks: dict[int, str], text: str) -> str:
    layout = [(number, len(chunk)) for number, chunk in chunks.items()]
    return f'{REFERS}"{sha256(f"{layout}{text}".encode()).hexdigest()[:32]}"'


def _survivors(text: str, old: dict[int, str]) -> Iterator[tuple[int, int, int]]:
    """The old chunks that the text still has, in order: each one's number, start and end. Short ones are left out."""
    position = 0
    for number, chunk in old.items():
        if len(chunk) >= _CHUNK // 4 and (start := text.find(chunk, position, position + _REACH)) >= 0:
            position = start + len(chunk)
            yield number, start, position


def _chunks(text: str, old: dict[int, str]) -> dict[int, str]:
    """It is empty if there are not enough free numbers between two chunks that stay."""
    chunks, before, position = dict[int, str](), 0, 0
    for number, start, end in (*_survivors(text, old), (_END, len(text), len(text))):
        count = -(-(start - position) // _CHUNK)
        if number - before <= count:
            return {}
        step, length = max((number - before) // (count + 1) // _SPARE_NUMBERS, 1), start - position
        for index in range(count):
            part = slice(position + length * index // count, position + length * (index + 1) // count)
            chunks[before + step * (index + 1)] = text[part]
        if start < end:
            chunks[number] = old[number]
        before, position = number, end
    return chunks
