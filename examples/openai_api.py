"""Add OpenAI's completions API to serve.py's app, with the same key, limits and batching.

Run `python examples/openai_api.py`, and give the client base_url="http://127.0.0.1:8000/v1".
"""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, FastAPI, Request
from fastapi.exception_handlers import http_exception_handler
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import Field, create_model, model_validator
from starlette.exceptions import HTTPException

import commands
import common
import decoding
import gpt
import models
import serve
from language_model import LanguageModel

MODEL = dict(id="gpt.py", object="model", created=int(time.time()), owned_by="local")
NEUTRAL_VALUES = dict(n=1, best_of=1, echo=False, suffix="", logit_bias={}, frequency_penalty=0, presence_penalty=0)
Stop = Annotated[str, Field(min_length=1, max_length=100)]
router = APIRouter(prefix="/v1", responses={"default": {"model": create_model("OpenAIError", error=dict)}})


class CompletionRequest(serve.GenerateRequest):
    """The body of POST /v1/completions."""

    prompt: str | Annotated[list[str], Field(min_length=1, max_length=64)] = ""  # type: ignore
    max_new_tokens: int = Field(16, alias="max_tokens", ge=0, le=4096)
    model: str = ""  # there is only one, so any name selects it
    user: str = ""
    stop: Stop | Annotated[list[Stop], Field(max_length=4)] = []  # type: ignore[assignment]
    stream: bool = False
    stream_options: dict[Literal["include_usage", "include_obfuscation"], bool | None] = {}

    @model_validator(mode="before")
    @classmethod
    def drop_neutral_values(cls, body: Any) -> Any:  # whatever remains and is not a field above is refused
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value not in (None, NEUTRAL_VALUES.get(name))}


def build_error(error: HTTPException) -> dict:
    kind = "server_error" if error.status_code >= 500 else "invalid_request_error"
    return {"error": {"message": error.detail, "type": kind, "param": None, "code": None}}


async def handle_error(request: Request, error: HTTPException) -> Response:
    if "/v1/" not in request.scope["path"]:
        return await http_exception_handler(request, error)
    return JSONResponse(build_error(error), 400 if error.status_code == 422 else error.status_code, error.headers)


async def stream_choices(jobs: list[serve.Job], stops: list[str], usage: dict[str, int]) -> AsyncIterator[dict]:
    """Yield the pieces of each prompt's completion in turn, and count their tokens in usage."""
    for index, job in enumerate(jobs):
        stop_filter = decoding.StopFilter(stops)
        choice = dict(index=index, logprobs=None, finish_reason=None)
        async for token in job.read():
            usage["completion_tokens"] += 1
            usage["total_tokens"] += 1
            if text := stop_filter.feed(token):
                yield choice | {"text": text}
            if stop_filter.stopped:
                job.put(None)
                break

        # A job with tokens to spare has ended at an end-of-text token.
        has_stopped = stop_filter.stopped or len(job.tokens) < job.sampling.max_new_tokens
        yield choice | {"text": stop_filter.pending, "finish_reason": "stop" if has_stopped else "length"}


async def stream_events(header: dict, choices: AsyncIterator[dict], usage: dict[str, int] | None) -> AsyncIterator[str]:
    try:
        async for choice in choices:
            yield f"data: {json.dumps(header | {'choices': [choice], 'usage': None})}\n\n"
        if usage:
            yield f"data: {json.dumps(header | {'choices': [], 'usage': usage})}\n\n"
        yield "data: [DONE]\n\n"
    except HTTPException as error:  # the status has been sent, so the stream has to report it
        yield f"data: {json.dumps(build_error(error))}\n\n"
    except asyncio.CancelledError:
        yield f"data: {json.dumps(build_error(serve.SHUTDOWN))}\n\n"


@router.post("/completions", **serve.ROUTE_OPTIONS)
async def create_completion(body: CompletionRequest, request: Request) -> Response:
    prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    stops = [body.stop] if isinstance(body.stop, str) else body.stop
    submit = partial(request.app.state.batcher.submit, body=body, request=request, stop=stops[0] if stops else "")
    jobs = await asyncio.gather(*map(submit, prompts))

    encode = request.app.state.loaded.tokenizer.encode
    prompt_tokens = await asyncio.wrap_future(serve.EXECUTOR.submit(lambda: sum(map(len, map(encode, prompts)))))
    usage = dict(prompt_tokens=prompt_tokens, completion_tokens=0, total_tokens=prompt_tokens)
    header = dict(id=f"cmpl-{uuid.uuid4().hex}", object="text_completion", created=int(time.time()), model=MODEL["id"])
    pieces = stream_choices(jobs, stops, usage)
    if body.stream:
        events = stream_events(header, pieces, usage if body.stream_options.get("include_usage") else None)
        return StreamingResponse(events, media_type="text/event-stream")
    choices = [{"text": ""} for _ in jobs]
    async for piece in pieces:
        choices[piece["index"]] = piece | {"text": choices[piece["index"]]["text"] + piece["text"]}
    return JSONResponse(header | {"choices": choices, "usage": usage})


@router.get("/models", **serve.ROUTE_OPTIONS)
async def list_models() -> dict:
    return {"object": "list", "data": [MODEL]}


@router.get("/models/{model_id}", **serve.ROUTE_OPTIONS)
async def get_model(model_id: str) -> dict:
    if model_id != MODEL["id"]:
        raise HTTPException(404, f"the only model is {MODEL['id']}")
    return MODEL


def create_app(loaded: LanguageModel) -> FastAPI:
    app = serve.create_app(loaded.stream, handle_error)
    app.state.loaded = loaded
    app.include_router(router)
    return app


def main() -> None:
    run = partial(serve.run_server, load=partial(commands.load_for_server, models.load), app=create_app)
    parser = serve.add_flags(common.build_parser(__doc__, run), run)
    common.add_model_flag(parser, serve.CHECKPOINT)
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
