"""Routes for supervisors and monitors."""

import asyncio
import threading
import time
from collections.abc import Callable

from fastapi import APIRouter, Request, Response
from prometheus_client import REGISTRY
from prometheus_client.exposition import choose_encoder
from starlette.responses import PlainTextResponse

from perdure.engine.backend import Backend
from perdure.logs import logger
from perdure.web import models
from perdure.web.responses import HEADERS, Json, problem

router = APIRouter(tags=["operations"])

_TIMEOUT_SECONDS = 2.0


class Probe:
    """A check that may hang. Anyone may ask for it, so requests share the one thread that is running it."""

    def __init__(self, name: str, check: Callable[[], object]) -> None:
        self.name = name
        self.check = check
        self.thread: threading.Thread | None = None
        self.has_passed = False

    def _run(self) -> None:
        try:
            self.has_passed = bool(self.check())
        except Exception as error:
            self.has_passed = False
            logger.warning("The check %r failed: %s", self.name, error)

    async def passes(self) -> bool:
        if self.thread is None or not self.thread.is_alive():
            self.thread = threading.Thread(target=self._run, name="perdure-check", daemon=True)
            try:
                self.thread.start()
            except RuntimeError:  # the process has no thread to spare
                return False
        thread, deadline = self.thread, time.monotonic() + _TIMEOUT_SECONDS
        while thread.is_alive() and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        return self.has_passed and not thread.is_alive()


@router.get("/healthz", response_model=models.Health)
async def get_health() -> Response:
    """The process answers."""
    return Json({"status": "ok", "checks": {}})


@router.get("/readyz", response_model=models.Health)
async def get_readiness(request: Request) -> Response:
    """The database and the other checks answer, and this process's worker can work. If not, the status is 503."""
    asked: list[Probe] = request.app.state.probes
    answers = await asyncio.gather(*(probe.passes() for probe in asked))
    checks = {probe.name: answer for probe, answer in zip(asked, answers, strict=True)}
    if Backend(request.app.state.engine).has_failing_worker:
        checks["worker"] = False
    if all(checks.values()):
        return Json({"status": "ok", "checks": checks})
    return problem(503, f"not ready: {', '.join(name for name in checks if not checks[name])}", checks=checks)


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(request: Request) -> Response:
    """Prometheus metrics."""
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(REGISTRY), headers={**HEADERS, "Content-Type": content_type})
