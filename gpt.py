"""A GPT in one file: it reads a text, learns to predict the next character, and generates more.
Run `python gpt.py train`, then `python gpt.py sample --prompt "Romeo"`. On a first reading, start at "Model" and
skip what is marked "Option": the rest is the classic GPT, which `--preset textbook` trains.
Shapes:  B  rows in a batch    C  channels: the numbers that represent a token    V  tokens in the vocabulary
         T  tokens in a row    H  attention heads                                 D  channels in a head: C / H"""

import inspect
import io
import json
import math
import os
import random
import re
import sys
import unicodedata
import zipfile
import zlib
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from time import time
from typing import Any, get_type_hints

import torch
import torch.nn.functional as F
from filelock import FileLock, Timeout
from torch import Tensor, cuda, distributed, nn


# ==== Configuration: each field is also a command-line flag, and its comment is that flag's help ======================
def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def to_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_fields(settings: Any) -> None:
    for name, kind in get_type_hints(type(settings)).items():
        value = getattr(settings, name)
        low = int(kind is int and name not in ("seed", "top_k", "max_new_tokens"))  # 1 for a size, otherwise 0
        high = MAXIMUM.get(name, 1e19)
        require(kind not in (int, float) or low <= value <= high, f"{to_flag(name)} {value} is outside {low} to {high}")
        vars(settings)[name] = kind(value) if callable(kind) else value  # a numpy scalar would not load once saved


@dataclass(frozen=True)
class Config:
    """The settings of a model and its training. These defaults are the classic GPT's."""

    preset: str = "textbook"  # fast, textbook (the classic GPT) or large
    data: str = "input.txt"  # the text file to train on
    encoding: str = "utf-8"  # that file's encoding
    out: str = "out"  # the directory for checkpoints and the log
    resume: bool = False  # continue the run in that directory
    overwrite: bool = False  # replace the run in that directory
    device: str = "auto"  # auto, cpu, cuda, cuda:N or mps
    precision: str = "auto"  # auto, fp32, tf32, bf16 or fp16
    compile: bool = False  # use torch.compile: a slow start, then faster steps
    cuda_graph: bool = True  # on one GPU, replay the forward and backward passes as a CUDA graph
    n_layer: int = 4  # Transformer blocks
    n_head: int = 4  # attention heads in a block
    n_embd: int = 128  # channels that represent a token
    block_size: int = 64  # the context length: how many tokens the model sees at once
    rotary: bool = False  # rotary position embeddings (RoPE) instead of learned ones
    token_shift: bool = False  # mix each token with the previous one
    qk_norm: bool = False  # normalize queries and keys
    relu: bool = False  # the cheaper ReLU activation instead of GELU
    muon: bool = False  # train the blocks' matrices with Muon instead of AdamW
    steps: int = 5000  # how many times the weights are updated; scaled to the text
    batch_size: int = 32  # windows of text in one forward pass; scaled to the text
    grad_accum: int = 1  # forward passes whose gradients add up to one step
    lr: float = 1e-3  # the peak learning rate: how far a step moves the weights
    weight_decay: float = 0.1  # how strongly each step shrinks the matrices toward zero; scaled to the text
    eps: float = 1e-8  # AdamW damps gradients below this size, such as those of rare tokens
    dropout: float = 0.0  # the fraction of channels that training zeroes at random; scaled to the text
    eval_every: int = 500  # steps from one evaluation and save to the next; scaled to the text
    seed: int = 1  # the same seed gives the same run

    def __post_init__(self) -> None:
        check_fields(self)
        require(self.precision in ("auto", "fp32", "tf32", "bf16", "fp16"), f"--precision {self.precision} is unknown")
        divisor = self.n_head * (2 if self.rotary else 1)  # RoPE rotates a head's channels in pairs
        require(self.n_embd % divisor == 0, f"--n-embd {self.n_embd} must be a multiple of {divisor} for this --n-head")


MAXIMUM = dict(n_layer=256, n_embd=8192, block_size=65536, batch_size=65536, grad_accum=4096, dropout=0.99, top_p=1)
OPTIONS = dict(rotary=True, token_shift=True, qk_norm=True, relu=True, muon=True)
PRESETS: dict = {"fast": dict(OPTIONS, n_head=2, block_size=128, batch_size=16, steps=1320, eps=1e-4)}
PRESETS["large"] = dict(OPTIONS, n_layer=6, n_head=6, n_embd=384, block_size=256, batch_size=64, steps=1900, eps=1e-5)
RANK = int(os.getenv("RANK", "0"))  # torchrun starts WORLD_SIZE processes, one for each GPU, and numbers them by RANK
WORLD_SIZE = int(os.getenv("WORLD_SIZE", "1"))
ENCODINGS = "gb18030 or big5 (Chinese), cp932 (Japanese), cp949 (Korean), cp1251 (Russian), cp1252 (Western), utf-16"
OUT_OF_MEMORY = re.compile("MemoryError|(out of|allocate|enough) memory")  # how each device's allocator reports it
CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {9, 10})  # characters that a terminal would execute


def configure(text: str, preset: str = "fast", **flags: Any) -> Config:
    """Scale a preset from 1 million characters to this text; flags override the result. The more epochs (passes over
    the text), parameters per character and distinct characters, the sooner a model memorizes: so regularize more."""
    if preset == "textbook":
        return replace(Config(precision="fp32"), **flags)
    require(preset in PRESETS, f"--preset {preset} is unknown")
    base = Config(preset, **PRESETS[preset])
    size = max(len(text) / 1e6, 0.03)  # in millions of characters. The constants below are empirical
    rows = round(base.batch_size * min(size, 1) ** 0.4)
    config = replace(base, **{"batch_size": rows} | flags)
    step_tokens = config.batch_size * config.block_size * config.grad_accum * WORLD_SIZE
    budget = base.steps * base.batch_size * base.block_size * min(size, 4) ** 0.67  # in tokens
    steps = flags.get("steps", math.ceil(budget / min(step_tokens, rows * base.block_size)))  # kept for a larger batch
    epochs = steps * step_tokens / size / 1e6
    capacity = config.n_layer * config.n_embd**2 / size  # proportional to the parameters per character
    decay = 0.00085 * epochs**0.5 * capacity**0.33 * len(set(text[: 10**6])) ** 0.25
    scaled = dict(weight_decay=round(max(decay, 0.05), 2), dropout=min(int((epochs / 5) ** 0.5), 4) / 10, steps=steps)
    scaled |= dict(eval_every=min(math.ceil(steps / max(epochs / 2, 5)), 500), lr=0.015 if config.muon else 0.002)
    return replace(config, **scaled | flags)


# ==== Tokenizer: from a text file to the integers that the model reads ================================================
def normalize(text: str) -> str:  # removes what depends on the editor: byte-order marks, CRLF, decomposed accents
    return unicodedata.normalize("NFC", re.sub("\r\n?", "\n", text.replace("\ufeff", "")))


def read_text(path: str | Path, encoding: str = "utf-8") -> str:
    require(not os.path.isdir(path), f"{path} is a directory: use examples/prepare.py")
    try:
        text = Path(path).read_text(encoding)
        require("\0" not in text, f"NUL in position {text.find('\0')}")
    except (ValueError, LookupError) as error:
        raise ValueError(f"{path}: {error}. Give --encoding {ENCODINGS}; or see examples/prepare.py") from None
    return normalize(text)


class Tokenizer:
    """A token is one character, and its id is its index in the vocabulary."""

    def __init__(self, source: str | list[str]) -> None:  # a text, or a saved vocabulary
        self.vocabulary = sorted(set(source)) if isinstance(source, str) else source
        require(all(len(token) == 1 for token in self.vocabulary), "subwords need examples/bpe.py")
        ids = {token: i for i, token in enumerate(self.vocabulary)}
        # An unknown character stands for a known one that differs only in quote style or in width, as ? and ？ do.
        groups = ["'‘’", '"”“', " \u3000", *(chr(c) + chr(c + 0xFEE0) for c in range(33, 127))]
        self.token_to_id = {c: ids[known] for group in groups for known in group if known in ids for c in group} | ids

    def encode(self, text: str) -> Tensor:
        text = normalize(text)
        unknown = "".join(sorted(set(text) - self.token_to_id.keys()))
        require(not unknown, f"the model never saw the characters {unknown!r}")
        # This is [token_to_id[c] for c in text], done in bulk, and stored in 1 or 4 bytes for each id.
        codec, dtype = ("latin-1", torch.uint8) if len(self.vocabulary) <= 256 else ("utf-32-le", torch.int32)
        buffer = bytearray(text.translate(str.maketrans(self.token_to_id)), codec, "surrogatepass")
        return torch.frombuffer(buffer, dtype=dtype) if text else torch.empty(0, dtype=dtype)

    def decode(self, ids: Iterable) -> str:
        return "".join(self.vocabulary[i] for i in ids)


# ==== Model: from tokens to logits, a score for each token that could come next =======================================
# Each token becomes a vector of C channels. Every block adds to these vectors, the residual stream, until each holds
# enough about the tokens up to its own to predict the next. Calling an nn.Module runs its forward method.
def compute_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """For each query, average the values, weighted by how well their keys match the query."""
    scores = q / math.sqrt(q.size(3)) @ k.mT  # (B, H, T, T). Without the 1 / sqrt(D), softmax would saturate
    # The causal mask is -inf above the diagonal. Without it, a token could read the one that it has to predict.
    mask = scores.new_full(scores.shape[2:], -math.inf).triu(k.size(2) - q.size(2) + 1)  # triu(1), without a cache
    weights = (scores + mask).softmax(-1)  # exp(s) / sum(exp(s)) in each row, and exp(-inf) = 0
    return weights @ v  # (B, H, T, T) @ (B, H, T, D) = (B, H, T, D)


def apply_rope(x: Tensor, angles: Tensor) -> Tensor:
    """Option: rotate channel pairs (i, i + D / 2) by angles set by position, so q @ k sees relative position."""
    return x * angles.cos().type_as(x) + x.roll(x.size(3) // 2, -1) * angles.sin().type_as(x)


class CausalSelfAttention(nn.Module):
    """Moves information between tokens. Each token emits a query (what it looks for), a key (what it offers) and a
    value (what it passes on). H heads do this side by side, so each can look for something else."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.qkv = nn.Linear(config.n_embd, 3 * config.n_embd, bias=False)  # multiplies by a learned matrix
        self.out = nn.Linear(config.n_embd, config.n_embd, bias=False)

    def forward(self, x: Tensor, rope: Tensor, cache: dict | None) -> Tensor:
        B, T, C = x.shape
        D = C // self.config.n_head
        q, k, v = self.qkv(x).view(B, T, -1, D).transpose(1, 2).chunk(3, 1)  # (B, T, 3C) to three of (B, H, T, D)
        if self.config.qk_norm:  # Option: bounded scores allow a higher learning rate
            q, k = torch.layer_norm(q, [D]), torch.layer_norm(k, [D])
        if self.config.rotary:  # Option
            q, k = apply_rope(q, rope), apply_rope(k, rope)
        if cache is not None:  # Option (KV cache): earlier tokens' keys and values never change, so reuse them
            k, v = self.update_cache(k, v, cache)
        fused = q.dtype == torch.float32 or not q.is_cpu  # torch's kernel computes compute_attention's formula, faster
        y = F.scaled_dot_product_attention(q, k, v, is_causal=T > 1) if fused else compute_attention(q, k, v)
        return self.out(y.transpose(1, 2).reshape(B, T, C))  # concatenate the heads, and mix them

    def update_cache(self, k: Tensor, v: Tensor, cache: dict) -> tuple:  # Option: store k and v, and return all stored
        B, H, T, D = k.shape
        kv_cache = cache.setdefault(self, k.new_empty(B, 2, H, self.config.block_size, D))
        slot = (cache["length"] - T) % self.config.block_size  # once it is full, the newest replaces the oldest
        kv_cache[:, :, :, slot : slot + T] = torch.stack([k, v], 1)
        return kv_cache[:, :, :, : cache["length"]].unbind(1)


class PreNorm(nn.LayerNorm):
    """Normalizes a layer's input: each token's vector gets mean 0 and variance 1, and then a learned scale."""

    def __init__(self, config: Config) -> None:
        super().__init__(config.n_embd, bias=False)
        self.mix: Any = nn.Parameter(torch.full([config.n_embd], 0.5)) if config.token_shift else None  # Option

    def forward(self, x: Tensor, cache: dict | None = None) -> Tensor:
        x = super().forward(x)
        return x if self.mix is None else self.shift_tokens(x, cache)  # Option

    def shift_tokens(self, x: Tensor, cache: dict | None) -> Tensor:
        """Option: mix each token with the previous one, which matters most, so that no head has to find it."""
        previous = cache[self] if cache and self in cache else F.pad(x, (0, 0, 1, -1))  # zeros, then x[:, :-1]
        if cache is not None:
            cache[self] = x[:, -1:]
        return x.lerp(previous, self.mix.type_as(x))  # x + mix * (previous - x)


class Block(nn.Module):
    """Attention gathers from other tokens, and then a small network, the MLP, computes on each token by itself."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        C = config.n_embd
        self.norm1 = PreNorm(config)
        self.attention = CausalSelfAttention(config)
        self.norm2 = PreNorm(config)
        activation = nn.ReLU() if config.relu else nn.GELU()  # without one, two Linear layers would equal one
        self.mlp = nn.Sequential(nn.Linear(C, 4 * C, bias=False), activation, nn.Linear(4 * C, C, bias=False))

    def forward(self, x: Tensor, rope: Tensor, cache: dict | None, dropout: float) -> Tensor:
        # Residual connections: each layer only adds to x, so gradients reach the first block undiminished.
        x = x + F.dropout(self.attention(self.norm1(x, cache), rope, cache), dropout)  # (B, T, C)
        return x + F.dropout(self.mlp(self.norm2(x, cache)), dropout)


class GPT(nn.Module):
    """A decoder-only Transformer: embeddings, a stack of blocks, and a score for every token in the vocabulary."""

    def __init__(self, config: Config, vocab_size: int) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(vocab_size, config.n_embd)  # a table with a learned vector for each id
        # Attention ignores order, so each position gets a learned vector too, or with RoPE a rotation.
        self.positions = None if config.rotary else nn.Embedding(config.block_size, config.n_embd)
        D = config.n_embd // config.n_head
        inv_freq = 10_000 ** -(torch.arange(0, D, 2) / D)  # Option (RoPE): each channel pair's radians per position
        self.inv_freq = nn.Buffer(torch.cat([-inv_freq, inv_freq]), persistent=False)  # negated for the rotation's -sin
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.norm = nn.LayerNorm(config.n_embd, bias=False)
        for matrix in (p for p in self.parameters() if p.ndim == 2):
            nn.init.normal_(matrix, std=0.02)  # small weights make the first prediction nearly uniform

    def forward(self, ids: Tensor, cache: dict | None = None) -> Tensor:
        """Map ids (B, T) to logits (B, T, V). Sampling passes a KV cache, so that it processes each token only once:
        a dict from "length" to the number of tokens so far, and from each layer to the tensor that it keeps of them."""
        start = cache["length"] if cache else 0
        end = start + ids.size(1)
        require(end <= self.config.block_size or (start and self.config.rotary), "more than block_size tokens")
        require(not start or end == start + 1, "a used cache takes 1 token")
        if cache is not None:
            cache["length"] = end
        position_ids = torch.arange(start, end, device=ids.device)
        x = self.tokens(ids.long())  # (B, T, C)
        if self.positions is not None:
            x = x + self.positions(position_ids)
        rope = position_ids.outer(self.inv_freq)  # Option: the angles (T, D) for apply_rope
        dropout = self.config.dropout if self.training and cache is None else 0.0
        x = F.dropout(x, dropout)  # losing random channels makes it harder to memorize the text
        for block in self.blocks:
            x = block(x, rope, cache, dropout)
        return F.linear(self.norm(x), self.tokens.weight)  # tied weights: the table that embeds tokens also scores them


# ==== Sampling: choose a token by its logit, append it, and repeat ====================================================
@dataclass(frozen=True)
class Sampling:
    """The settings for generating one row of text."""

    max_new_tokens: int = 500  # how many tokens to generate
    temperature: float = 0.8  # 0 always takes the likeliest token; higher is more random
    top_k: int = 40  # keep only this many of the likeliest tokens; 0 keeps all
    top_p: float = 1.0  # keep only the likeliest tokens that add up to this probability
    seed: int | None = None  # the same seed gives the same text
    __post_init__ = check_fields  # type: ignore[misc]


def sample_tokens(logits: Tensor, settings: list[Sampling], uniforms: list[float]) -> list[int]:
    """Sample an id from each row of logits (B, V), given that row's settings and a random number in [0, 1)."""
    table = [[s.temperature or 1e-99, s.top_k or math.inf, s.top_p] for s in settings]
    temperature, top_k, top_p = torch.tensor(table, dtype=torch.double).chunk(3, 1)  # each (B, 1)
    logits, ids = logits.cpu().topk(int(top_k.max().clamp(1, logits.size(1))))  # sorted, the likeliest first
    if not logits[:, 0].isfinite().all():
        raise FloatingPointError("logits are not finite")
    logits = (logits - logits[:, :1]) / temperature  # a low temperature widens the gaps between logits
    logits.masked_fill_(torch.arange(ids.size(1)) >= top_k, -math.inf)
    probs = logits.softmax(-1)
    probs.masked_fill_(probs.cumsum(-1) - probs > top_p, 0)  # drop a token if the likelier ones exceed top_p
    cdf = probs.cumsum(-1)  # a uniform number falls in each token's interval of this with that token's probability
    chosen = torch.searchsorted(cdf, cdf.new_tensor(uniforms)[:, None] * cdf[:, -1:])
    return ids.gather(1, chosen).flatten().tolist()


@torch.inference_mode()
def stream(model: GPT, tokenizer: Tokenizer, prompts: list[str], settings: list[Sampling]) -> Iterator[dict[int, str]]:
    """Predict, sample, append and yield {row: new text}, repeatedly. All rows share a position, so none is padded."""
    require(not isinstance(prompts, str), "prompts must be a list")
    context = model.config.block_size
    tokens = [tokenizer.encode(prompt)[-context:].tolist() or [0] for prompt in prompts]  # id 0 is usually "\n"
    ends = [len(ids) + s.max_new_tokens for ids, s in zip(tokens, settings, strict=True)]
    rngs = [random.Random(s.seed) for s in settings]  # one for each row, so that no row affects another
    rows = list(range(len(prompts)))  # the prompts that are still in the batch
    cache: dict = {}
    for position in range(min(map(len, tokens), default=0), max(ends, default=0)):
        if position in ends:  # finished rows leave the batch
            keep = [i for i, row in enumerate(rows) if position < ends[row]]
            rows = [rows[i] for i in keep]
            cache |= {layer: cache[layer][keep] for layer in cache if layer != "length"}
        if position > context and not model.config.rotary:  # learned positions cannot slide: read the window again
            cache = {}
        start = position - 1 if cache else max(0, position - context)
        input_ids = torch.tensor([tokens[row][start:position] for row in rows])
        logits = model(input_ids.to(model.tokens.weight.device), cache)[:, -1]  # (B, V)
        active_rows = [row for row in rows if len(tokens[row]) == position]  # the others are still reading a prompt
        uniforms = [rngs[row].random() if row in active_rows else 0 for row in rows]
        next_ids = sample_tokens(logits, [settings[row] for row in rows], uniforms)
        for row in active_rows:
            tokens[row].append(next_ids[rows.index(row)])
        yield {row: tokenizer.decode(tokens[row][-1:]) for row in active_rows}


def generate(model: GPT, tokenizer: Tokenizer, prompts: list[str], settings: Sampling) -> list[str]:
    outputs = list(stream(model, tokenizer, prompts, [settings] * len(prompts)))
    return ["".join(output.get(row, "") for output in outputs) for row in range(len(prompts))]


# ==== Checkpoints: one file holds all that sampling needs, and loads on any device ====================================
def get_device(name: str) -> torch.device:
    devices = [f"cuda:{i}" for i in range(cuda.device_count())]
    if name == "cuda" or (name == "auto" and devices):
        name = f"cuda:{os.getenv('LOCAL_RANK', '0')}"
    devices += ["mps", "cpu"] if torch.mps.is_available() and WORLD_SIZE == 1 else ["cpu"]  # mps is Apple's GPU
    require(name in ["auto", *devices], f"--device {name} is not in {devices}. A GPU needs a CUDA build of torch")
    return torch.device(devices[0] if name == "auto" else name)


def write_atomically(path: Path, content: bytes) -> None:
    with open(path.with_name(f".{path.name}.tmp"), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)  # a rename is atomic: a crash leaves the old file or the new one, never half


def save(path: str | Path, model: GPT, tokenizer: Tokenizer, **extra: Any) -> None:
    weights = getattr(model, "_orig_mod", model).state_dict()  # torch.compile wraps the model
    config = vars(model.config) | dict(data="", out="", resume=False, overwrite=False)
    saved = dict(format=2, config=config, vocabulary=tokenizer.vocabulary, weights=weights)
    torch.save(saved | extra, buffer := io.BytesIO())
    write_atomically(Path(path), buffer.getvalue())


def read_checkpoint(path: Path, key: str = "weights") -> tuple[GPT, dict]:  # a checkpoint without key is refused
    require(path.is_file(), f"no checkpoint at {path}: run `gpt.py train`")
    content = path.read_bytes()
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))  # torch.load does not verify its own zip's checksums
        require(not archive.testzip() and not any(entry.external_attr for entry in archive.infolist()), "bad zip")
        saved = torch.load(io.BytesIO(content), "cpu", weights_only=True)  # so that the file can run no code
        if saved["format"] <= 2 and saved[key]:
            model = GPT(Config(**saved["config"]), len(saved["vocabulary"]))
            model.load_state_dict(saved["weights"])
            return model, saved
    except Exception as error:  # a damaged file can raise almost anything
        require(OUT_OF_MEMORY.search(repr(error)), f"{path} is damaged or foreign: try the run's other checkpoint")
        raise
    raise ValueError(f"{path} has the newer format {saved['format']}: update gpt.py")


def load(path: str | Path, device: str = "cpu", tokenizer_class: Any = Tokenizer) -> tuple[GPT, Tokenizer]:
    model, saved = read_checkpoint(Path(path, "best.pt") if os.path.isdir(path) else Path(path))
    return model.to(get_device(device)).eval(), tokenizer_class(saved["vocabulary"])


# ==== Training: measure the loss, and move every weight in the direction that lowers it ===============================
def get_batches(ids: Tensor, step: int, config: Config) -> Tensor:
    """Each window starts 0.618 of the text after the last: the golden ratio leaves fewer gaps than random starts do."""
    count = config.grad_accum * config.batch_size
    indices = torch.arange(count).double() + ((step - 1) * WORLD_SIZE + RANK) * count
    starts = (random.Random(config.seed).random() + indices * (5**0.5 - 1) / 2) % 1
    windows = ids.unfold(0, config.block_size + 1, 1)  # a view of every possible window
    return windows[(starts * len(windows)).long().view(config.grad_accum, -1)]  # (grad_accum, B, T + 1)


def compute_loss(model: nn.Module, batch: Tensor) -> Tensor:
    """Cross-entropy: the mean of -ln(the probability given to the true next token), in nats. Guessing scores ln V."""
    inputs, targets = batch[:, :-1], batch[:, 1:]  # such as "Rome" and "omeo"
    return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten().long())


@torch.no_grad()
def evaluate(model: GPT, ids: Tensor) -> float:
    require(len(ids) > 1, "evaluate needs 2 tokens")
    T = min(model.config.block_size, len(ids) - 1)
    windows = ids.to(model.tokens.weight.device).unfold(0, T + 1, T)  # consecutive: (count, T + 1)
    count = min(len(windows), 1024)  # of more than that, take an evenly spaced subset
    batches = windows[torch.arange(count) * len(windows) // count].split(model.config.batch_size)
    was_training = model.training
    total = sum(compute_loss(model.eval(), batch) * len(batch) for batch in batches)  # eval() turns dropout off
    model.train(was_training)
    return float(total) / count


def get_learning_rate(step: int, config: Config) -> float:
    warmup = min(1, step / (0.05 * config.steps))  # start slowly, since the first gradients are unreliable
    return config.lr * warmup * (1 + math.cos(math.pi * (step - 1) / config.steps)) / 2  # end slowly, to converge


def orthogonalize(x: Tensor) -> Tensor:
    """Option (Muon): bring a matrix's singular values near 1, so that weak directions are learned as fast as strong."""
    if x.size(1) > x.size(2):  # x is (matrices, rows, columns), and wide ones are cheaper
        return orthogonalize(x.mT).mT * math.sqrt(x.size(1) / x.size(2))
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):  # Newton-Schulz iteration: x = 3.4445 x - 4.775 gram @ x + 2.0315 gram @ gram @ x
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Optimizer:
    """AdamW: move each weight against its gradient's moving average, divided by that gradient's typical size."""

    def __init__(self, model: GPT) -> None:
        groups: dict = {}  # parameters of one shape are stacked, and updated together
        for name, p in model.named_parameters():
            use_muon = model.config.muon and p.ndim == 2 and "blocks" in name
            if p.requires_grad:
                groups.setdefault((use_muon, p.shape), []).append(p)
        self.param_groups = [{"params": groups[key], "muon": key[0]} for key in groups]
        self.moments = [g[0].new_zeros(2, len(g), *g[0].shape) for g in groups.values()]  # exp_avg and exp_avg_sq

    @torch.no_grad()
    def step(self, step: int, lr: float, config: Config, beta1: float = 0.9, beta2: float = 0.99) -> None:
        for group, (exp_avg, exp_avg_sq) in zip(self.param_groups, self.moments, strict=True):
            grad = torch.stack([p.grad for p in group["params"]])
            exp_avg.lerp_(grad, 1 - beta1)  # beta1 * exp_avg + (1 - beta1) * grad
            if group["muon"]:  # Option
                update = orthogonalize(grad.lerp(exp_avg, beta1))
            else:  # both averages start at zero, and dividing by 1 - beta**step corrects that bias
                exp_avg_sq.lerp_(grad * grad, 1 - beta2)
                rms = (exp_avg_sq / (1 - beta2**step)).sqrt()
                update = exp_avg / (1 - beta1**step) / (rms + config.eps)
            torch._foreach_mul_(group["params"], 1 - lr * config.weight_decay * (grad.ndim > 2))  # only matrices decay
            torch._foreach_sub_(group["params"], update.float().contiguous().unbind(), alpha=lr)  # p -= lr * update


def get_precision(name: str, device: torch.device) -> str:  # 16-bit products are faster only on hardware built for them
    if name == "auto" and device.type == "cuda":
        return "bf16" if cuda.is_bf16_supported(False) else "fp16"  # False: emulation does not count
    has_bf16 = any(map(torch.cpu.get_capabilities().get, ["avx512_bf16", "amx_bf16"]))
    return name.replace("auto", "bf16" if device.type == "cpu" and has_bf16 else "fp32")


def print_status(message: str, end: str = "\n") -> None:
    if RANK == 0 and (end or sys.stderr.isatty()):  # only a terminal gets the progress line, which \r\x1b[K erases
        print("\r\x1b[K" * sys.stderr.isatty() + message.translate(CONTROLS), end=end, file=sys.stderr, flush=True)


class Trainer:
    """Takes training steps: the forward pass, the backward pass, and the weight update."""

    def __init__(self, model: GPT, device: torch.device) -> None:
        self.config = config = model.config
        self.model = model.to(device)
        self.precision = get_precision(config.precision, device)
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.precision)
        self.autocast = torch.autocast(device.type, dtype, bool(dtype), cache_enabled=False)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.precision == "fp16")
        self.optimizer: Any = Optimizer(model)
        ddp = nn.parallel.DistributedDataParallel(model) if WORLD_SIZE > 1 else model
        self.wrapped: Any = torch.compile(ddp) if config.compile else ddp
        self.batches = torch.zeros(config.grad_accum, config.batch_size, config.block_size + 1).long().to(device)
        self.loss = torch.zeros((), device=device)  # this and batches only change in place: a graph fixes addresses
        self.backprop = self.compute_gradients
        if config.cuda_graph and self.loss.is_cuda and WORLD_SIZE == 1:
            self.capture_graph()

    def compute_gradients(self) -> None:
        self.model.train().zero_grad()
        self.loss.zero_()
        for micro_step, batch in enumerate(self.batches, 1):  # gradients add up, so small batches act as a large one
            self.wrapped.require_backward_grad_sync = micro_step == len(self.batches)  # torchrun: one all-reduce
            with self.autocast:
                loss = compute_loss(self.wrapped, batch) / len(self.batches)
            self.scaler.scale(loss).backward()  # adds to each weight's .grad: how the loss changes as that weight grows
            self.loss += loss.detach()

    def capture_graph(self) -> None:
        """Python launches kernels more slowly than a GPU runs them. A CUDA graph replays them all with one launch."""
        cuda.synchronize()
        with cuda.stream(cuda.Stream()):
            self.compute_gradients()  # a warm-up, since lazy initialization cannot be captured
            try:
                with cuda.graph(graph := cuda.CUDAGraph(), stream=cuda.current_stream()):
                    self.compute_gradients()
                self.backprop = graph.replay
            except RuntimeError as error:
                print_status(f"no CUDA graph: {error!r:.99}")
                rng = cuda.default_generators[self.loss.device.index]
                rng.graphsafe_set_state(rng.clone_state())  # a failed capture leaves the generator in capture mode

    def step(self, step: int, batches: Tensor) -> tuple[Tensor, Tensor]:
        torch.manual_seed(hash((self.config.seed, step, RANK)))  # so that a resumed run repeats its dropout
        self.batches.copy_(batches, non_blocking=True)
        self.backprop()  # compute_gradients, or its graph
        self.scaler.unscale_(self.optimizer)  # fp16 only: the loss was scaled up, or small gradients would round to 0
        grad_norm = nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)  # limits the effect of an outlier batch
        with self.autocast:  # for Muon's products. The scaler skips the step if fp16 overflowed
            self.scaler.step(self.optimizer, step, get_learning_rate(step, self.config), self.config)
        self.scaler.update()
        return self.loss.clone(), grad_norm  # as tensors, since reading a value would wait for the GPU

    def validate(self, val_ids: Tensor, train_ids: Tensor) -> float:
        with self.autocast:
            loss = evaluate(self.model.eval(), val_ids)
            if loss < 20 or evaluate(self.model, train_ids) < 20:  # 20 on both is far worse than guessing; so is NaN
                return loss
        raise FloatingPointError("training diverged: lower --lr")


def save_run(trainer: Trainer, tokenizer: Tokenizer, checksum: int, log: list) -> None:
    if RANK == 0 and log:
        out = Path(trainer.config.out)
        state = dict(data=os.path.abspath(trainer.config.data), checksum=checksum, log=log)
        state |= dict(moments=trainer.optimizer.moments, scaler=trainer.scaler.state_dict())
        save(out / "last.pt", trainer.model, tokenizer, **state)  # first, since the other two files derive from it
        # A loss near or above ln V ranks nothing, as its text is unlike the rest. Such losses tie, and the latest wins.
        losses = [min(entry["val_loss"], 0.8 * math.log(len(tokenizer.vocabulary))) for entry in log]
        if losses[-1] == min(losses):
            save(out / "best.pt", trainer.model, tokenizer)
        (out / "log.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in log))


def restore_run(trainer: Trainer, checksum: int) -> list:
    config = trainer.config
    _, saved = read_checkpoint(Path(config.out, "last.pt"), "log")
    for name in ("preset", "n_layer", "n_head", "n_embd", "block_size", *OPTIONS):
        require(getattr(config, name) == saved["config"][name], f"--resume cannot change {to_flag(name)}")
    require(checksum == saved["checksum"], "the text changed: see examples/finetune.py")
    require(config.steps >= saved["log"][-1]["step"], f"the run is past --steps {config.steps}")
    trainer.model.load_state_dict(saved["weights"])
    trainer.optimizer.moments = [m.to(trainer.loss.device) for m in saved["moments"]]
    trainer.scaler.load_state_dict(saved["scaler"] or trainer.scaler.state_dict())
    return saved["log"]


def open_run(config: Config, stack: ExitStack) -> torch.device:  # closing the stack undoes all of this
    require(config.out, "config.out names no directory")
    device = get_device(config.device)
    stack.enter_context(torch.accelerator.device_index(device.index))
    stack.enter_context(FileLock(f"{config.out}/.lock{RANK}", timeout=0))  # the OS releases it if the process is killed
    if config.resume == config.overwrite and any(Path(config.out).glob("*.pt")):
        raise FileExistsError(f"{config.out} holds a run: use --resume, --overwrite or a new --out")
    stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("high" if config.precision == "tf32" else "highest")
    if WORLD_SIZE > 1:  # each process reads its own batches, and their gradients are averaged
        distributed.init_process_group("gloo" if device.type == "cpu" else "nccl")
        stack.callback(distributed.destroy_process_group)
    return device


def train(model: GPT, tokenizer: Tokenizer, text: str) -> list[dict]:
    """Train the model in place as model.config says, and return the log of its evaluations."""
    config = model.config
    text = normalize(text)
    require(len(text) // 10 > config.block_size, f"{len(text)} characters are too few for this --block-size")
    with ExitStack() as stack:
        trainer = Trainer(model, open_run(config, stack))
        checksum = zlib.crc32(text.encode())
        log = restore_run(trainer, checksum) if config.resume else []
        save_run(trainer, tokenizer, checksum, log)  # completes a save that was interrupted
        split = len(text) * 9 // 10  # the last tenth is never trained on, so memorizing cannot lower its loss
        train_ids, val_ids = tokenizer.encode(text[:split]), tokenizer.encode(text[split:])
        step_tokens = trainer.batches[..., 1:].numel() * WORLD_SIZE
        print_status(f"{len(text):,} characters, from {text[:40]!r}; vocabulary {len(tokenizer.vocabulary)}\n{config}")
        size = sum(p.numel() for p in model.parameters())
        epochs = config.steps * step_tokens / len(train_ids)
        print_status(f"{size:,} parameters, {epochs:.1f} epochs, {trainer.loss.device}, {trainer.precision}")
        losses, start_time = [], time()
        for step in range(log[-1]["step"] + 1 if log else 1, config.steps + 1):
            loss, grad_norm = trainer.step(step, get_batches(train_ids, step, config))
            losses.append(loss)
            step_time = (time() - start_time) / len(losses)
            print_status(f"step {step}/{config.steps}, {step_time * (config.steps - step):.0f} s left", end="")
            if step % config.eval_every == 0 or step == config.steps:  # losses are per character, even with subwords
                entry = dict(step=step, train_loss=float(sum(losses)) / len(losses) * len(train_ids) / split)
                entry["val_loss"] = trainer.validate(val_ids, train_ids) * len(val_ids) / (len(text) - split)
                entry |= dict(grad_norm=grad_norm.nan_to_num(-1, -1).item(), tokens_per_s=int(step_tokens / step_time))
                entry["seconds"] = time() - start_time + (log[-1]["seconds"] if log else 0)
                if loss.is_cuda:
                    entry["vram_mb"] = cuda.memory_allocated() // 2**20
                    entry["vram_peak_mb"] = cuda.max_memory_allocated() // 2**20
                log.append(entry)
                save_run(trainer, tokenizer, checksum, log)
                print_status("".join(f"{key} {round(entry[key], 4)}  " for key in entry) + "saved for --resume")
                losses, start_time = [], time()
    return log


# ==== Command line ====================================================================================================
def run_train(tokenizer_class: Any = Tokenizer, out: str = "out", **flags: Any) -> None:
    saved = read_checkpoint(Path(out, "last.pt"), "log")[1] if flags.get("resume") else {}
    flags = (
        (saved and saved["config"] | {"data": saved["data"]}) | flags | {"out": out}
    )  # flags override saved settings
    text = read_text(flags.get("data", Config.data), flags.get("encoding", "utf-8"))
    tokenizer = tokenizer_class(saved.get("vocabulary", text))
    config = configure(text, **flags)
    torch.manual_seed(config.seed)
    model = GPT(config, len(tokenizer.vocabulary))
    log = train(model, tokenizer, text)
    print_status(generate(model, tokenizer, [""], Sampling(200))[0])
    print_status(f"Best val_loss {min(e['val_loss'] for e in log):.4f}. Next: sample --checkpoint {out}")


def run_sample(checkpoint: str, device: str, prompt: str, load: Any = load, stream: Any = stream, **flags: Any) -> None:
    count = flags.pop("num_samples")
    seed = flags.pop("seed", random.getrandbits(64))
    require(1 <= count <= 1024, "--num-samples must be from 1 to 1024")
    settings = [Sampling(seed=seed + row * 2**64, **flags) for row in range(count)]
    hidden = CONTROLS if sys.stdout.isatty() else {}
    texts = [prompt] * count
    for output in stream(*load(checkpoint, device), texts, settings):
        texts = [text + (output.get(row) or "") for row, text in enumerate(texts)]
        print(texts[0].translate(hidden), end="", flush=True)  # the first sample appears as it is generated
        texts[0] = ""
    print("\n---\n".join(texts).translate(hidden), flush=True)


def add_flags(parser: ArgumentParser, run: Any, defaults: Any, **extra: Any) -> None:
    comments = dict(re.findall(r"(\w+): .*  # (.*)", inspect.getsource(type(defaults))))
    for name, value in (extra | vars(defaults)).items():
        kind = int if value is None else type(value)
        parsing: Any = {"action": BooleanOptionalAction} if kind is bool else {"type": kind}
        parser.add_argument(to_flag(name), default=SUPPRESS, help=f"{comments.get(name, '')} [{value}]", **parsing)
    parser.set_defaults(run=run, **extra)


def build_parser() -> tuple:  # with its subcommands, which examples/bpe.py extends
    parser = ArgumentParser()
    commands = parser.add_subparsers(required=True)
    add_flags(commands.add_parser("train", help="train a model"), run_train, configure("a" * 10**6))
    extra = dict(checkpoint="out/best.pt", prompt="", num_samples=1, device="auto")
    add_flags(commands.add_parser("sample", help="continue a prompt"), run_sample, Sampling(), **extra)
    return parser, commands


def run_command(parser: ArgumentParser) -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    flags = vars(parser.parse_args())
    try:
        require(sum(x.startswith("--da") for x in sys.argv) < 2, "give one --data, or see examples/prepare.py")
        flags.pop("run")(**flags)
    except BrokenPipeError:  # the reader of stdout has exited, as `| head` does
        os._exit(1)
    except KeyboardInterrupt:
        sys.exit("\nStopped.")
    except Timeout:
        sys.exit("error: another run uses this --out")
    except (OSError, ValueError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except (RuntimeError, MemoryError) as error:
        if OUT_OF_MEMORY.search(repr(error)):
            sys.exit("error: out of memory: lower --batch-size or --n-embd")
        raise


if __name__ == "__main__":
    run_command(build_parser()[0])
