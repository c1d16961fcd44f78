"""Reading and writing the kept recordings. Never change one: every later version has to take them as they are."""

import base64
import gzip
import json
import re
import socket
import zlib
from contextlib import suppress
from pathlib import Path

FOLDER = Path(__file__).parent


def recordings(host):
    """What every format has recorded on a host, by names such as `format-1/timers`."""
    return {
        f"{path.name.partition('.')[0]}/{name}": recording
        for path in sorted(FOLDER.glob(f"format-*.{host}.json.gz"))
        for name, recording in json.loads(gzip.decompress(path.read_bytes())).items()
    }


def keep(number, host, record):
    path = FOLDER / f"format-{number}.{host}.json.gz"
    if path.exists():
        raise SystemExit(f"{path.name} exists, and a kept file is never replaced")
    data = json.dumps(record(), separators=(",", ":")).encode()
    local = re.compile(rf"/(work|tmp|root|home|Users)\b|\.py\\*\"|\b{re.escape(socket.gethostname())}\b".encode())
    for layer in layers(data):
        text = re.sub(rb'"[A-Za-z0-9+/]{80,}={0,2}"', b"", layer)  # Base64 can spell a short name by chance.
        if found := local.search(text):
            raise SystemExit(f"the recording tells of this machine: {text[max(found.start() - 80, 0) :][:200]}")
    with open(path, "xb") as file:
        file.write(gzip.compress(data, mtime=0))


def layers(data):
    """The data, and whatever is encoded or compressed in it."""
    yield data
    for text in set(re.findall(rb'"([A-Za-z0-9+/]{8,}={0,2})"', data)):
        with suppress(ValueError):
            inner = base64.b64decode(text)
            with suppress(zlib.error):
                inner = zlib.decompress(inner)
            yield from layers(inner)
