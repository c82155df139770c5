"""Add OpenAI's completions and chat completions to serve.py's app, with the same key, limits and batching.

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
from pydantic import AliasChoices, Field, create_model, model_validator
from starlette.exceptions import HTTPException

import commands
import common
import decoding
import gpt
import models
import records
import serve
from language_model import LanguageModel

MODEL = dict(id="gpt.py", object="model", created=int(time.time()), owned_by="local")
NEUTRAL_VALUES = dict(n=1, best_of=1, echo=False, suffix="", logit_bias={}, frequency_penalty=0, presence_penalty=0)
NEUTRAL_VALUES |= dict(store=False, tools=[], response_format={"type": "text"})
TOKEN_LIMIT_NAMES = AliasChoices("max_completion_tokens", "max_tokens")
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

    def get_stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class ChatRequest(CompletionRequest):
    """The body of POST /v1/chat/completions."""

    messages: list[dict] = Field(min_length=1, examples=[[{"role": "user", "content": "Hello"}]])
    prompt: Literal[""] = ""
    max_new_tokens: int = Field(1024, validation_alias=TOKEN_LIMIT_NAMES, ge=0, le=4096)
    logprobs: Literal[False] = False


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


async def convert_to_deltas(choices: AsyncIterator[dict]) -> AsyncIterator[dict]:
    yield dict(index=0, logprobs=None, finish_reason=None, delta=dict(role="assistant", content=""))
    async for choice in choices:
        content = choice.pop("text")
        yield choice | dict(delta=dict(content=content))


async def complete(prompts: list[str], stops: list[str], body: CompletionRequest, request: Request) -> Response:
    """Both routes answer alike, except in the names of the response's parts."""
    is_chat = isinstance(body, ChatRequest)
    submit = partial(request.app.state.batcher.submit, body=body, request=request, stop=stops[0] if stops else "")
    jobs = await asyncio.gather(*map(submit, prompts))

    encode = request.app.state.loaded.tokenizer.encode
    prompt_tokens = await asyncio.wrap_future(serve.EXECUTOR.submit(lambda: sum(map(len, map(encode, prompts)))))
    usage = dict(prompt_tokens=prompt_tokens, completion_tokens=0, total_tokens=prompt_tokens)
    header = dict(id=f"cmpl-{uuid.uuid4().hex}", object="text_completion", created=int(time.time()), model=MODEL["id"])
    if is_chat:
        header |= dict(id=f"chat{header['id']}", object="chat.completion.chunk" if body.stream else "chat.completion")

    pieces = stream_choices(jobs, stops, usage)
    if body.stream:
        pieces = convert_to_deltas(pieces) if is_chat else pieces
        events = stream_events(header, pieces, usage if body.stream_options.get("include_usage") else None)
        return StreamingResponse(events, media_type="text/event-stream")

    choices: list[dict] = [{"text": ""} for _ in jobs]
    async for piece in pieces:
        choices[piece["index"]] = piece | {"text": choices[piece["index"]]["text"] + piece["text"]}
    if is_chat:
        choices[0]["message"] = dict(role="assistant", content=choices[0].pop("text"), refusal=None)
    return JSONResponse(header | {"choices": choices, "usage": usage})


@router.post("/completions", **serve.ROUTE_OPTIONS)
async def create_completion(body: CompletionRequest, request: Request) -> Response:
    prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    return await complete(prompts, body.get_stops(), body, request)


@router.post("/chat/completions", **serve.ROUTE_OPTIONS)
async def create_chat_completion(body: ChatRequest, request: Request) -> Response:
    loaded = request.app.state.loaded
    try:
        stops = loaded.get_chat_stops() + body.get_stops()
        prompt = loaded.format_chat(records.read_messages({"messages": body.messages}), add_reply_prompt=True)
    except ValueError as error:
        raise HTTPException(422, f"messages: {error}") from None
    return await complete([prompt], stops, body, request)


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
