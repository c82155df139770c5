"""Serve a model over HTTP: `python serve.py`, or `uvicorn serve:app`. Try it at /docs."""

import asyncio
import logging
import os
import re
import secrets
from argparse import ArgumentParser
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field, create_model
from starlette.exceptions import HTTPException

import gpt

MAX_BODY_BYTES = 100_000
CHECKPOINT = os.getenv("GPT_CHECKPOINT", "out/best.pt")
SHUTDOWN = HTTPException(503, "the server is shutting down")
LOOPBACK = re.compile(r"(?i)(localhost|(::ffff:)?127(\.\d+){3}|\[::1\])(:\d+)?|::1")

# The first option limits a chunked body. The second gives the /docs page a field for the key.
ROUTE_OPTIONS: dict = dict(max_body_size=MAX_BODY_BYTES, dependencies=[Depends(HTTPBearer(auto_error=False))])

# All model work queues for this one thread, so batches take turns by the token and the event loop stays free.
EXECUTOR = ThreadPoolExecutor(1)


# ==== Generating: from requests to batches, and from tokens back to requests ==========================================


def load_source(checkpoint: str) -> Callable:
    """A source maps (prompts, settings) to an iterator of {row: the text of one token, or None to end that row}."""
    return partial(gpt.stream, *EXECUTOR.submit(gpt.load, checkpoint, "auto").result())


class GenerateRequest(BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    """A prompt and its sampling settings."""

    prompt: str = Field(examples=[""])  # the one prompt that every model accepts
    max_new_tokens: int = Field(100, ge=0, le=4096)
    temperature: float = Field(gpt.Sampling.temperature, ge=0)
    top_k: int | None = Field(gpt.Sampling.top_k, ge=0)
    top_p: float = Field(gpt.Sampling.top_p, ge=0, le=1)
    seed: int | None = None
    stop: str = ""


class Job:
    """One prompt in progress. Its queue gets each token's text, and None or an error to end it early."""

    def __init__(self, prompt: str, sampling: gpt.Sampling, request: Request) -> None:
        self.prompt = prompt
        self.sampling = sampling
        self.tokens: list[str] = []
        self.remaining_tokens = sampling.max_new_tokens
        self.token_queue: asyncio.Queue = asyncio.Queue()

        # The body has been read, so the only message that can still come is the client's disconnect.
        self.disconnect_task = asyncio.ensure_future(request.receive())
        self.disconnect_task.add_done_callback(lambda _: self.put(None))

    def put(self, token: str | HTTPException | None) -> None:
        if self.remaining_tokens:
            self.token_queue.put_nowait(token)
            self.remaining_tokens -= 1
            if isinstance(token, str):
                self.tokens.append(token)
            if not isinstance(token, str) or self.sampling.is_finished(self.tokens):
                self.remaining_tokens = 0

    async def read(self) -> AsyncIterator[str]:
        while self.remaining_tokens or self.token_queue.qsize():
            if isinstance(token := await self.token_queue.get(), HTTPException):
                raise token
            if token is not None:
                yield token


class Batcher:
    """Puts requests that arrive together into one batch, which costs little more than a single request."""

    def __init__(self, source: Callable) -> None:
        self.source = source
        self.jobs: list[Job] = []
        self.next_batch: list = []
        self.tasks: list = []  # the event loop holds only weak references to them

    async def submit(self, prompt: str, body: GenerateRequest, request: Request, stop: str = "") -> Job:
        # Generating no tokens checks the prompt, so that a bad one cannot fail a whole batch.
        try:
            await asyncio.wrap_future(EXECUTOR.submit(lambda: [*self.source([prompt], [gpt.Sampling(0)])]))
            sampling = gpt.Sampling(body.max_new_tokens, body.temperature, body.top_k or 0, body.top_p, body.seed, stop)
        except ValueError as error:
            raise HTTPException(422, str(error)) from None

        self.jobs = [job for job in self.jobs if job.remaining_tokens]
        if len(self.jobs) >= 64:
            raise HTTPException(429, "64 requests in progress")

        # The first job of a batch starts the task that will run it.
        if not self.next_batch:
            self.tasks = [task for task in self.tasks if not task.done()] + [asyncio.create_task(self.run_batch())]
        job = Job(prompt, sampling, request)
        self.jobs.append(job)
        self.next_batch.append(job)
        return job

    async def run_batch(self) -> None:
        # Jobs with fewer tokens left finish first, so that their clients' next requests can join this batch.
        while any(0 < job.remaining_tokens < min(j.remaining_tokens for j in self.next_batch) for job in self.jobs):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.01)
        batch, self.next_batch = self.next_batch, []

        try:
            outputs = self.source([job.prompt for job in batch], [job.sampling for job in batch])
            while any(job.remaining_tokens for job in batch):
                for row, token in (await asyncio.wrap_future(EXECUTOR.submit(next, outputs))).items():
                    batch[row].put(token)
        except Exception:
            logging.exception("the model failed")
            for job in batch:
                job.put(HTTPException(503, "the model failed"))


# ==== HTTP: who may ask, and the routes ===============================================================================


def check_loopback(request: Request) -> None:
    """Host counts, since a web page can point its own name at 127.0.0.1, and so does each client that a proxy names."""
    headers = request.headers
    addresses = [request.client.host if request.client else "", headers.get("host", ""), *headers.getlist("x-real-ip")]
    addresses += re.findall(r"[^, ]+", ",".join(headers.getlist("x-forwarded-for")))
    addresses += re.findall(r'(?i)for="?([^";,]*)', ",".join(headers.getlist("forwarded")))
    if not all(map(LOOPBACK.fullmatch, addresses)):
        raise HTTPException(403, "set GPT_API_KEY to serve other hosts")


def check_key(request: Request) -> None:
    """With GPT_API_KEY set, all but three public paths need it. Without one, only this machine is served."""
    if not (key := os.getenv("GPT_API_KEY")):
        return check_loopback(request)

    scheme, _, token = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
    has_key = scheme.lower() == b"bearer" and secrets.compare_digest(token.lstrip(b" "), key.encode())
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    if not has_key and path not in ("/health", "/docs", "/openapi.json"):
        raise HTTPException(401, "wrong key", {"WWW-Authenticate": "Bearer"})


def check_size(request: Request) -> None:
    """Starlette would refuse this too, but in plain text."""
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise HTTPException(413)


def create_app(source: Callable, handle_error: Callable = http_exception_handler) -> FastAPI:
    app = FastAPI(title="gpt.py", responses={"default": {"model": create_model("Error", detail=str)}})
    app.state.batcher = Batcher(source)

    # As middleware, the checks run before any body is read. uvicorn cancels the requests that outlast its shutdown.
    async def guard_request(inner: Callable, scope: dict, receive: Callable, send: Callable) -> None:
        try:
            if scope["type"] == "http":
                check_key(Request(scope))
                check_size(Request(scope))
            await inner(scope, receive, send)
        except (HTTPException, asyncio.CancelledError) as error:
            response = await handle_error(Request(scope), error if isinstance(error, HTTPException) else SHUTDOWN)
            with suppress(RuntimeError):  # a streamed response has already begun
                await response(scope, receive, send)

    app.add_middleware(lambda inner: partial(guard_request, inner))
    app.add_exception_handler(HTTPException, handle_error)

    @app.exception_handler(RequestValidationError)  # the default handler echoes the input, and fails on NaN
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        causes = [f"{list(cause['loc'])}: {cause['msg']}" for cause in error.errors()]
        return await handle_error(request, HTTPException(422, "; ".join(causes)))

    @app.get("/health")
    async def get_health() -> dict:
        return {"status": "ok"}

    @app.post("/generate", **ROUTE_OPTIONS)
    async def generate(body: GenerateRequest, request: Request) -> dict[str, str]:
        job = await app.state.batcher.submit(body.prompt, body, request, body.stop)
        return {"text": body.prompt + "".join([token async for token in job.read()])}

    return app


# ==== Command line ====================================================================================================


def __getattr__(name: str) -> FastAPI:
    """`uvicorn serve:app` loads a model, and `import serve` does not."""
    if name != "app":
        raise AttributeError(name)
    try:
        return globals().setdefault(name, create_app(load_source(CHECKPOINT)))
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None


def run_server(checkpoint: str, host: str, port: int, load: Callable = load_source, app: Callable = create_app) -> None:
    gpt.require(0 <= port <= 65535, f"--port {port} is outside 0 to 65535")
    uvicorn.run(app(load(checkpoint)), host=host, port=port, timeout_graceful_shutdown=5)


def add_flags(parser: ArgumentParser, run: Callable = run_server) -> ArgumentParser:
    parser.add_argument("--checkpoint", default=CHECKPOINT)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.set_defaults(run=run)
    return parser


if __name__ == "__main__":
    gpt.run_command(add_flags(ArgumentParser(description=__doc__)))
