"""Which heavy libraries a command loads."""

import subprocess
import sys

from benchmarks.workers import sender

WEB = {"aiohttp", "fastapi", "httpx", "jinja2", "requests", "starlette", "uvicorn", "websockets"}
BROKERS = {"aio_pika", "aiormq", "boto3", "botocore", "confluent_kafka"}
HOSTS = {"inngest", "perdure.hosts", "temporalio"}
SCRIPT = "import sys, perdure.cli; perdure.cli.main(sys.argv[1:], standalone_mode=False); print(*sys.modules)"


def heavy(url, command):
    with sender(url) as engine:
        engine.start("order", "o-1")
    arguments, expected = {"--help": ([], "Usage:"), "show": (["o-1", "--db", url], "o-1")}[command]
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, command, *arguments], text=True)
    if expected not in output:
        raise AssertionError(f"perdure {command} printed {output!r:.300}")
    return {"count": len(set(output.splitlines()[-1].split()) & (WEB | BROKERS | HOSTS))}
