"""A hook for MkDocs. The site has only docs/, so a link to another file of the repository becomes its path."""

import re


def on_page_markdown(markdown, **details):
    def as_path(link):
        text, path = link.groups()
        return f"`{path}`" if path in text else f"{text} (`{path}`)"

    return re.sub(r"\[([^]]+)\]\(\.\./([^)]+)\)", as_path, markdown)
