"""A reverse proxy that takes a prefix off each path, as one in front of a service does."""

import httpx
from fastapi import FastAPI, Request, Response

PREFIX = "/ops/flows"


def behind_proxy(serve, app):
    """Serve an application and its proxy, and give the address at which a browser finds it."""

    async def told_prefix(scope, receive, send):
        # This is what uvicorn does with `--root-path`.
        if scope["type"] == "http":
            scope |= {
                "root_path": PREFIX,
                "path": PREFIX + scope["path"],
                "raw_path": PREFIX.encode() + scope["raw_path"],
            }
        await app(scope, receive, send)

    upstream, proxy = serve(told_prefix), FastAPI()

    @proxy.get(PREFIX + "/{rest:path}")
    def forward(request: Request):
        target = request.scope["raw_path"].removeprefix(PREFIX.encode()) + b"?" + request.scope["query_string"]
        answer = upstream.send(
            httpx.Request("GET", upstream.base_url.copy_with(raw_path=target), headers=request.headers.raw)
        )
        return Response(answer.content, answer.status_code, answer.headers)

    return f"{serve(proxy).base_url}{PREFIX}"
