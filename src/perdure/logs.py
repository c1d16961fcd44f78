"""The logger, and how users' text is kept from forging lines or steering a terminal."""

import logging
import traceback
from contextlib import suppress
from typing import Any

from perdure.processes import may_be_signal


class _ContainedLogger(logging.LoggerAdapter[logging.Logger]):
    """An application's handler or filter may raise, and the code that logged must go on all the same."""

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        try:
            self.logger.log(level, msg, *args, stacklevel=2, **options)
        except BaseException as error:
            if may_be_signal(error):
                raise
            with suppress(Exception):
                traceback.print_exc()


logger = _ContainedLogger(logging.getLogger("perdure"))


def one_line(text: str) -> str:
    return text if text.isprintable() else "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
