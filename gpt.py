"""A GPT in one file. It reads a text, learns to predict the next character, and then generates more.

    python gpt.py train
    python gpt.py sample --prompt "Romeo"

Read from here to the end of `train`: that is the GPT. The rest of the file makes it fast and safe to operate.

A tensor is an array of numbers, and the comments give its shape in these letters:

    B  rows in a batch: pieces of text that are processed side by side     H  attention heads
    T  tokens in a row                                                     D  channels in a head: C / H
    C  channels: the numbers that represent one token                      V  tokens in the vocabulary
"""

import errno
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
from array import array
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import accumulate
from numbers import Integral, Real
from pathlib import Path
from pickle import UnpicklingError
from time import time
from typing import Annotated, Any, get_args, get_type_hints

import torch
import torch.nn.functional as F
from filelock import FileLock, Timeout
from torch import Tensor, cuda, distributed, nn

# ==== Configuration ===================================================================================================


@dataclass(frozen=True)
class Config:
    """The settings of a model and its training. Each is also a command-line flag, with its description as the help.

    These defaults are the classic GPT. `python gpt.py train` starts from the preset `fast` instead, which turns the
    five refinements on and fits the training settings to the text.
    """

    # The model
    n_layer: Annotated[int, "Transformer blocks"] = 4
    n_head: Annotated[int, "attention heads in a block"] = 4
    n_embd: Annotated[int, "channels that represent a token"] = 128
    block_size: Annotated[int, "the context length: how many tokens the model sees at once"] = 64

    # Five refinements of the classic GPT. Each is explained where it is used.
    rotary: Annotated[bool, "rotary position embeddings (RoPE) instead of learned ones"] = False
    qk_norm: Annotated[bool, "normalize queries and keys"] = False
    token_shift: Annotated[bool, "mix each token with the previous one"] = False
    relu: Annotated[bool, "the ReLU activation instead of GELU"] = False
    muon: Annotated[bool, "train the blocks' matrices with Muon instead of AdamW"] = False

    # Training
    steps: Annotated[int, "how many times the weights are updated"] = 5000
    batch_size: Annotated[int, "rows in one forward pass"] = 32
    grad_accum: Annotated[int, "forward passes whose gradients add up to one step"] = 1
    lr: Annotated[float, "the peak learning rate: how far a step moves the weights"] = 1e-3
    weight_decay: Annotated[float, "how strongly each step shrinks the matrices toward zero"] = 0.1
    eps: Annotated[float, "AdamW damps gradients below this size, such as those of rare tokens"] = 1e-8
    dropout: Annotated[float, "the fraction of channels that training zeroes at random"] = 0.0
    eval_every: Annotated[int, "steps from one evaluation and save to the next"] = 500
    seed: Annotated[int, "decides the initial weights, the batches and dropout"] = 1

    # Files and hardware
    preset: Annotated[str, "fast, textbook (the classic GPT) or large"] = "textbook"
    data: Annotated[str, "the text file to train on"] = "input.txt"
    encoding: Annotated[str, "that file's encoding"] = "utf-8"
    out: Annotated[str, "the directory for checkpoints and the log"] = "out"
    resume: Annotated[bool, "continue the run in that directory"] = False
    overwrite: Annotated[bool, "replace the run in that directory"] = False
    device: Annotated[str, "auto, cpu, cuda, cuda:N or mps"] = "auto"
    precision: Annotated[str, "auto, fp32, tf32, bf16 or fp16"] = "auto"
    compile: Annotated[bool, "use torch.compile: a slow start, then faster steps"] = False
    cuda_graph: Annotated[bool, "on one GPU, replay the forward and backward passes as a CUDA graph"] = True

    def __post_init__(self) -> None:
        check_config(self)


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


# ==== Tokenizer: from text to the integers that the model reads =======================================================


class Tokenizer:
    """A token is one character. The vocabulary lists the distinct tokens, and a token's id is its index there."""

    def __init__(self, source: str | list[str]) -> None:
        """Take the vocabulary from a text, or reuse a saved one."""
        self.vocabulary = sorted(set(source)) if isinstance(source, str) else source
        ids = {token: index for index, token in enumerate(self.vocabulary)}
        self.token_to_id = get_variant_ids(ids) | ids  # a prompt may have ' where the text had ’

    def encode(self, text: str) -> Tensor:
        text = normalize(text)  # line endings and accents, which differ between editors
        unknown = "".join(sorted(set(text) - self.token_to_id.keys()))
        require(not unknown, f"the model never saw the characters {unknown!r}")

        # This is [token_to_id[character] for character in text], stored in 1 or 4 bytes for each id instead of 8.
        typecode, dtype = ("B", torch.uint8) if len(self.vocabulary) <= 256 else ("i", torch.int32)
        ids = array(typecode, map(self.token_to_id.__getitem__, text))
        return torch.frombuffer(ids, dtype=dtype) if ids else torch.empty(0, dtype=dtype)

    def decode(self, ids: Iterable) -> str:
        return "".join(self.vocabulary[index] for index in ids)


# ==== Model: from ids to logits, a score for each token that could come next ==========================================
#
# Each token becomes a vector of C channels. Every block then adds to these vectors, until each one holds enough about
# the text up to its token to predict the next. The parts come in order from the whole model down to attention.
#
# Each part is an nn.Module: __init__ creates its weights, and calling it runs `forward`. Only sampling passes a
# `cache`, so think of it as None here. With the refinements off, too, `rope` is unused and PreNorm is a LayerNorm.


class GPT(nn.Module):
    """A decoder-only Transformer: embeddings, a stack of blocks, and a score for every token in the vocabulary."""

    def __init__(self, config: Config, vocab_size: int) -> None:
        super().__init__()
        self.config = config

        # An embedding is a table of learned vectors: one table has a vector for each token, one for each position.
        # RoPE replaces the second. Its frequencies are a buffer: a tensor of the model that is not trained.
        self.tokens = nn.Embedding(vocab_size, config.n_embd)
        self.positions = None if config.rotary else nn.Embedding(config.block_size, config.n_embd)
        self.frequencies = nn.Buffer(compute_rope_frequencies(config), persistent=False)

        self.blocks = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.norm = nn.LayerNorm(config.n_embd, bias=False)
        self.initialize_weights()

    def initialize_weights(self) -> None:
        """Fill every matrix with small random numbers, so that the first predictions are nearly uniform."""
        generator = torch.Generator().manual_seed(int(self.config.seed))
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02, generator=generator)

    def forward(self, ids: Tensor, cache: dict | None = None) -> Tensor:
        """Map ids (B, T) to logits (B, T, V). The logits at each position predict the token after it."""
        position_ids = get_position_ids(ids, cache, self.config)  # (T,): 0, 1, 2, ... unless there is a cache

        # Look up what each token is, and where it is. With RoPE, attention gets the positions as angles instead.
        x = self.tokens(ids.long())  # (B, T, C)
        if self.positions is not None:
            x = x + self.positions(position_ids)
        angles = position_ids.outer(self.frequencies)  # (T, D)
        rope = angles.cos(), angles.sin()

        # Dropout zeroes random channels in training, which makes it harder to memorize the text.
        dropout = self.config.dropout if self.training and cache is None else 0.0
        x = F.dropout(x, dropout)
        for block in self.blocks:
            x = block(x, rope, cache, dropout)

        # A token's logit is the dot product of its embedding with x. Reusing that table is called weight tying.
        return F.linear(self.norm(x), self.tokens.weight)  # (B, T, V)


class Block(nn.Module):
    """Attention gathers information from other tokens. Then a small network, the MLP, transforms each vector."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        C = config.n_embd
        self.norm1 = PreNorm(config)
        self.attention = CausalSelfAttention(config)
        self.norm2 = PreNorm(config)

        # A Linear layer multiplies by a learned matrix. Without an activation between them, two would equal one.
        # ReLU is max(0, x), and GELU is a smooth version of it that takes longer to compute.
        expand = nn.Linear(C, 4 * C, bias=False)
        activation = nn.ReLU() if config.relu else nn.GELU()
        self.mlp = nn.Sequential(expand, activation, nn.Linear(4 * C, C, bias=False))

    def forward(self, x: Tensor, rope: tuple, cache: dict | None, dropout: float) -> Tensor:
        # Residual connections: each layer adds its result to x (B, T, C), so it only has to learn a correction.
        x = x + F.dropout(self.attention(self.norm1(x, cache), rope, cache), dropout)
        return x + F.dropout(self.mlp(self.norm2(x, cache)), dropout)


class PreNorm(nn.LayerNorm):
    """Prepares a layer's input. LayerNorm gives each token's vector mean 0 and variance 1, then a learned scale."""

    def __init__(self, config: Config) -> None:
        super().__init__(config.n_embd, bias=False)
        self.mix = nn.Parameter(torch.full([config.n_embd], 0.5)) if config.token_shift else None

    def forward(self, x: Tensor, cache: dict | None = None) -> Tensor:
        x = super().forward(x)
        if self.mix is None:
            return x

        # Token shift. The previous token matters most, so mix it in here, and attention need not learn to find it.
        # The padding makes previous[:, t] equal to x[:, t - 1], and zero for t = 0.
        previous = cache[self] if cache and self in cache else F.pad(x, (0, 0, 1, -1))  # (B, T, C)
        if cache is not None:
            cache[self] = x[:, -1:]
        return x.lerp(previous, self.mix.type_as(x))  # (1 - mix) * x + mix * previous


class CausalSelfAttention(nn.Module):
    """Moves information between tokens.

    Each token computes a query (what it looks for), a key (what it offers) and a value (what it passes on). It then
    receives the values of the tokens whose keys match its query. H heads do this side by side, each with D channels,
    so that each can look for something else.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.qkv = nn.Linear(config.n_embd, 3 * config.n_embd, bias=False)
        self.out = nn.Linear(config.n_embd, config.n_embd, bias=False)

    def forward(self, x: Tensor, rope: tuple, cache: dict | None) -> Tensor:
        B, T, C = x.shape
        H = self.config.n_head
        D = C // H

        # One matrix gives 3C numbers for each token. `view` cuts them into 3H vectors of D channels, and `transpose`
        # moves those to dimension 1, which then holds H queries, H keys and H values.
        heads = self.qkv(x).view(B, T, 3 * H, D).transpose(1, 2)  # (B, 3H, T, D)
        qk, v = heads.tensor_split([2 * H], dim=1)  # the queries and keys, and the values

        # Two refinements treat queries and keys alike. QK norm bounds the scores, which allows a higher learning rate.
        if self.config.qk_norm:
            qk = torch.layer_norm(qk, [D])
        if self.config.rotary:
            qk = apply_rope(qk, *rope)
        q, k = qk.chunk(2, dim=1)  # each (B, H, T, D), as v is

        if cache is not None:
            k, v = update_kv_cache(self, k, v, cache)

        # compute_attention, just below, is the formula. torch's kernel computes it faster, except in 16 bits on a CPU.
        if q.is_cpu and q.dtype != torch.float32:
            y = compute_attention(q, k, v)
        else:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=T > 1)  # one query has no later key to mask

        # Join the heads' results, (B, H, T, D) to (B, T, C), and let a last matrix mix them.
        return self.out(y.transpose(1, 2).reshape(B, T, C))


def compute_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """For each query, average the values, weighted by how well their keys match the query."""
    # A score is the dot product of a query and a key (.mT transposes). Dividing by sqrt(D) keeps its size near 1.
    scores = q / math.sqrt(q.size(3)) @ k.mT  # (B, H, T, D) @ (B, H, D, T) = (B, H, T, T)

    # The causal mask is -inf wherever the key comes after the query, or a token could read what it has to predict.
    # For T = 3 it is [[0, -inf, -inf], [0, 0, -inf], [0, 0, 0]]. Keys from a cache add columns of zeros on the left.
    cached_count = k.size(2) - q.size(2)
    mask = scores.new_full(scores.shape[2:], -math.inf).triu(1 + cached_count)

    # Softmax, exp(score) / sum(exp(scores)), gives each query weights that add up to 1. exp(-inf) is 0.
    weights = (scores + mask).softmax(dim=-1)
    return weights @ v  # (B, H, T, T) @ (B, H, T, D) = (B, H, T, D)


def compute_rope_frequencies(config: Config, base: float = 10_000) -> Tensor:
    """RoPE tells attention where the tokens are, by rotating each query and key in proportion to its position.

    The dot product of two rotated vectors then depends on the distance between their tokens. Channels i and i + D / 2
    form a point in a plane. Each such pair has its own frequency, so that both short and long distances show.
    """
    D = config.n_embd // config.n_head
    frequencies = base ** -(torch.arange(0, D, 2) / D)  # radians per position, from 1 down to about 1 / base

    # The first channel of a pair gets the negative angle. As sin(-t) = -sin(t), it gets a cos - b sin below.
    return torch.cat([-frequencies, frequencies])  # (D,)


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each pair of channels (a, b) to (a cos - b sin, b cos + a sin)."""
    partners = x.roll(x.size(3) // 2, dims=3)  # b where x has a, and a where x has b
    return x * cos.type_as(x) + partners * sin.type_as(x)


# ==== Sampling: choose a token by its logit, append it, and repeat ====================================================


@dataclass(frozen=True)
class Sampling:
    """The settings for continuing one prompt."""

    max_new_tokens: Annotated[int, "how many tokens to generate"] = 500
    temperature: Annotated[float, "0 always takes the likeliest token; higher is more random"] = 0.8
    top_k: Annotated[int, "keep only this many of the likeliest tokens; 0 keeps all"] = 40
    top_p: Annotated[float, "keep only the likeliest tokens that add up to this probability"] = 1.0
    seed: Annotated[int | None, "the same seed gives the same text"] = None
    stop: Annotated[str, r"end after generating this text; on the command line, \n is a newline"] = ""

    def __post_init__(self) -> None:
        check_fields(self)

    def is_finished(self, new_tokens: list[str]) -> bool:
        has_stopped = self.stop != "" and self.stop in "".join(new_tokens[-len(self.stop) :])
        return has_stopped or len(new_tokens) >= self.max_new_tokens


def sample_token(logits: Tensor, settings: Sampling, rng: random.Random) -> int:
    """Choose an id at random, given the logits (V,) of one position."""
    # Top-k: keep the highest scores and their ids, the very highest first. So few are handled fastest as lists.
    scores, ids = map(Tensor.tolist, logits.topk(min(settings.top_k or len(logits), len(logits))))
    if not math.isfinite(scores[0]):
        raise FloatingPointError("the model's logits are not finite")
    if settings.temperature == 0:
        return ids[0]

    # Softmax: a token's probability is proportional to exp(score). A low temperature widens the gaps between scores.
    weights = [math.exp((score - scores[0]) / settings.temperature) for score in scores]

    # Top-p: keep tokens until their share of the total weight passes top_p.
    running_totals = list(accumulate(weights))
    count = 1 + bisect(running_totals, settings.top_p * running_totals[-1])

    return rng.choices(ids[:count], weights[:count])[0]


def generate(model: GPT, tokenizer: Tokenizer, prompts: list[str], settings: Sampling) -> list[str]:
    """Return the continuation of each prompt. For one prompt, `stream` is in essence this loop:

        ids = tokenizer.encode(prompt).tolist()
        for _ in range(settings.max_new_tokens):
            window = torch.tensor([ids[-block_size:]])  # (1, T): as much as the model can see
            logits = model(window)[0, -1]  # (V,): the prediction for the token after the last
            ids.append(sample_token(logits, settings, rng))

    It also puts the prompts into one batch, and caches what the model has computed for earlier tokens.
    """
    outputs = list(stream(model, tokenizer, prompts, [settings] * len(prompts)))
    return ["".join(output.get(row, "") for output in outputs) for row in range(len(prompts))]


# ==== Training: measure the loss, and move every weight in the direction that lowers it ===============================


def split_text(text: str) -> tuple[str, str]:
    """Hold the last tenth out for validation. It is never trained on, so memorizing cannot lower its loss."""
    split = len(text) * 9 // 10
    return text[:split], text[split:]


def get_batches(ids: Tensor, step: int, config: Config) -> Tensor:
    """Return the windows of text that this step learns from: (grad_accum, B, T + 1)."""
    windows = ids.unfold(0, config.block_size + 1, 1)  # every run of T + 1 consecutive ids, without copying

    # In effect, this selects windows at random. First number them in the order that training reads them. Several
    # processes share the numbers; with one process, WORLD_SIZE is 1 and RANK is 0.
    window_count = config.grad_accum * config.batch_size
    window_numbers = torch.arange(window_count).double() + ((step - 1) * WORLD_SIZE + RANK) * window_count

    # Random starts would work, but leave gaps. Moving on by 0.618 of the text (the golden ratio) covers it evenly.
    offset = random.Random(int(config.seed)).random()
    fractions = (offset + window_numbers * (math.sqrt(5) - 1) / 2) % 1
    return windows[(fractions * len(windows)).long().view(config.grad_accum, -1)]


def compute_loss(model: nn.Module, batch: Tensor) -> Tensor:
    """Cross-entropy: the mean of -ln(the probability given to the true next token). Its unit is the nat.

    A perfect prediction has a loss of 0, and a uniform one a loss of ln V.
    """
    inputs = batch[:, :-1]  # "Rome", if the window is "Romeo"
    targets = batch[:, 1:]  # "omeo"
    logits = model(inputs)  # (B, T, V)
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten().long())


@torch.no_grad()
def evaluate(model: GPT, ids: Tensor) -> float:
    """Return the mean loss over consecutive windows of ids, or over 1,024 evenly spaced ones if there are more."""
    require(len(ids) > 1, f"evaluate needs 2 tokens, not {len(ids)}")
    T = min(model.config.block_size, len(ids) - 1)
    windows = ids.to(model.tokens.weight.device).unfold(0, T + 1, T)
    window_count = min(len(windows), 1024)
    windows = windows[torch.arange(window_count) * len(windows) // window_count]

    was_training = model.training
    model.eval()  # turns dropout off
    total = sum(compute_loss(model, batch) * len(batch) for batch in windows.split(model.config.batch_size))
    model.train(was_training)
    return float(total) / window_count


def get_learning_rate(step: int, config: Config) -> float:
    """Rise over the first 5% of the steps, while gradients are unreliable. Fall to 0 along a cosine, to converge."""
    warmup = min(1, step / (0.05 * config.steps))
    decay = (1 + math.cos(math.pi * (step - 1) / config.steps)) / 2
    return config.lr * warmup * decay


class Optimizer:
    """Turns gradients into weight updates. A weight's gradient says how the loss changes as that weight grows.

    AdamW moves each weight against the moving average of its gradient, divided by that gradient's typical size. Muon,
    a refinement for the blocks' matrices, passes the moving average through `orthogonalize` instead.
    """

    def __init__(self, model: GPT) -> None:
        # Parameters of one shape form a group. Updating them as one stacked tensor takes far fewer operations.
        groups: dict = {}
        for name, parameter in model.named_parameters():
            use_muon = model.config.muon and parameter.ndim == 2 and "blocks" in name
            if parameter.requires_grad:
                groups.setdefault((use_muon, parameter.shape), []).append(parameter)

        # Each weight has two moving averages, its moments: of its gradient and, for AdamW, of that gradient's square.
        # A group's moments have the shape (2, parameters in the group, *the shape of one).
        self.param_groups = [{"params": groups[key], "muon": key[0]} for key in groups]
        self.moments = [group[0].new_zeros(2, len(group), *group[0].shape) for group in groups.values()]

    @torch.no_grad()
    def step(self, step: int, lr: float, config: Config, beta1: float = 0.9, beta2: float = 0.99) -> None:
        for group, (mean, mean_square) in zip(self.param_groups, self.moments, strict=True):
            # A parameter that the forward pass did not use has no gradient.
            parameters = group["params"]
            grad = torch.stack([torch.zeros_like(p) if p.grad is None else p.grad for p in parameters])

            mean.lerp_(grad, 1 - beta1)  # mean = beta1 * mean + (1 - beta1) * grad
            if group["muon"]:
                update = orthogonalize(grad.lerp(mean, beta1))  # Nesterov momentum: count the newest gradient again
            else:
                # Both averages start at zero, and dividing by 1 - beta**step corrects that bias.
                mean_square.lerp_(grad * grad, 1 - beta2)
                typical_size = (mean_square / (1 - beta2**step)).sqrt()
                update = mean / (1 - beta1**step) / (typical_size + config.eps)

            # Shrink the matrices (weight decay), and then set p -= lr * update. _foreach does so for a whole list.
            if parameters[0].ndim > 1:
                torch._foreach_mul_(parameters, 1 - lr * config.weight_decay)
            torch._foreach_sub_(parameters, update.float().contiguous().unbind(), alpha=lr)


def orthogonalize(x: Tensor) -> Tensor:
    """Muon's update. A gradient matrix is a sum of simple patterns, whose strengths are called its singular values.

    A few strong patterns dominate. This gives all of them about the same strength, so that weak ones are learned too.
    """
    _, row_count, column_count = x.shape  # a stack of matrices
    if row_count > column_count:  # the transpose is cheaper, and the factor keeps the entries' size
        return orthogonalize(x.mT).mT * math.sqrt(row_count / column_count)

    # The Newton-Schulz iteration x = a x + (b gram + c gram @ gram) @ x drives the singular values to about 1.
    # m.baddbmm(p, q, beta=b, alpha=c) is b * m + c * (p @ q), in one operation.
    a, b, c = 3.4445, -4.775, 2.0315
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = gram.baddbmm(gram, gram, beta=b, alpha=c)
        x = x.baddbmm(polynomial, x, beta=a)
    return x


def train(model: GPT, tokenizer: Tokenizer, text: str) -> list[dict]:
    """Train the model in place as model.config says, and return the log of its evaluations.

    Each step is: get_batches, compute_loss, backward, clip_grad_norm_ and optimizer.step.
    """
    config = model.config
    text = normalize(text)
    require(len(text) // 10 > config.block_size, f"{len(text)} characters are too few for this block_size")
    device = get_device(config.device)

    with acquire_resources(config, device):
        model.to(device).train()
        optimizer: Any = Optimizer(model)

        # Where it is faster, `autocast` multiplies in 16 bits. `scaler` acts only in fp16, where it scales the loss
        # up so that small gradients do not round to zero.
        autocast, scaler = set_up_precision(config.precision, device)

        # `run` holds the ids of split_text's two parts. It also resumes, logs and saves.
        run = Run(model, tokenizer, text, optimizer, scaler)

        # compute_gradients, below, reads `batches` and adds to `loss_sum`. These two tensors are only ever updated in
        # place, because a CUDA graph (a recording of that function, which a GPU replays faster) reuses their memory.
        batches = get_batches(run.train_ids, 1, config).to(device)
        loss_sum = torch.zeros((), device=device)
        wrapped_model = wrap_model(model)  # the model itself, unless it is compiled or runs in several processes

        def compute_gradients() -> None:
            model.zero_grad()

            # Gradients add up, so several small batches act as one large one. Usually there is only one.
            for index, batch in enumerate(batches, start=1):
                wrapped_model.require_backward_grad_sync = index == len(batches)  # only for several processes

                # The forward pass computes the loss, and the backward pass each parameter's gradient, its .grad.
                with autocast:
                    loss = compute_loss(wrapped_model, batch) / len(batches)
                scaler.scale(loss).backward()
                loss_sum.add_(loss.detach())

        if config.cuda_graph and batches.is_cuda and WORLD_SIZE == 1:
            compute_gradients = capture_graph(compute_gradients)
            loss_sum.zero_()

        # The training loop.
        for step in range(run.step + 1, config.steps + 1):
            seed_device(device, hash((config.seed, step, RANK)))  # so that a resumed run repeats its dropout
            batches.copy_(get_batches(run.train_ids, step, config), non_blocking=batches.is_cuda)
            compute_gradients()

            # Clip the gradients to a total length of 1, which limits the effect of an unusual batch.
            scaler.unscale_(optimizer)
            grad_norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)

            # Update the weights. This is optimizer.step(step, lr, config), which the scaler skips if fp16 overflowed.
            with autocast:
                scaler.step(optimizer, step, get_learning_rate(step, config), config)
            scaler.update()
            run.show_progress(step)

            if step % config.eval_every == 0 or step == config.steps:
                with autocast:
                    val_loss = evaluate(model, run.val_ids)
                run.record(step, loss_sum.item(), val_loss, grad_norm)
                loss_sum.zero_()

    model.eval()
    run.print_best()
    return run.log


# The GPT ends here. What follows operates it.

# ==== Fast sampling: many prompts in one batch, and a cache so that the model reads each token once ===================
#
# A cache is a dict, empty at first. It maps "length" to the number of tokens read, and each layer to the tensor that
# it keeps of them.


@torch.inference_mode()
def stream(model: GPT, tokenizer: Tokenizer, prompts: list[str], settings: list[Sampling]) -> Iterator[dict[int, str]]:
    """Continue each prompt by its settings. After each pass of the model, yield {row: the text of its new token}."""
    require(not isinstance(prompts, str) and len(prompts) == len(settings), "prompts must be a list, one per setting")
    block_size = model.config.block_size

    # The state of each row. An empty prompt starts from id 0, which is usually a newline.
    ids = [tokenizer.encode(prompt)[-block_size:].tolist() or [0] for prompt in prompts]
    new_tokens: list = [[] for _ in prompts]
    rngs = [random.Random(sampling.seed) for sampling in settings]

    # All rows advance together from the end of the shortest prompt, so that none needs padding.
    position = min(map(len, ids), default=0)
    rows = list(range(len(prompts)))
    cache: dict = {}
    while unfinished := [row for row in rows if not settings[row].is_finished(new_tokens[row])]:
        # Finished rows leave the batch, and so the cache.
        if unfinished != rows:
            indices = [rows.index(row) for row in unfinished]
            cache |= {layer: cache[layer][indices] for layer in cache if layer != "length"}
            rows = unfinished

        # With a cache, the model reads only the newest token. Learned positions end at block_size, though, so past
        # that it has to read the last block_size tokens afresh.
        if position > block_size and not model.config.rotary:
            cache = {}
        start = position - 1 if cache else max(0, position - block_size)
        inputs = torch.tensor([ids[row][start:position] for row in rows])
        logits = model(inputs.to(model.tokens.weight.device), cache)[:, -1]  # (B, V), from the last position

        # Sample the next token of each row that is past its prompt.
        output = {}
        for row, row_logits in zip(rows, logits.cpu(), strict=True):
            if len(ids[row]) == position:
                token_id = sample_token(row_logits, settings[row], rngs[row])
                ids[row].append(token_id)
                output[row] = tokenizer.decode([token_id])
                new_tokens[row].append(output[row])
        position += 1
        yield output


def get_position_ids(ids: Tensor, cache: dict | None, config: Config) -> Tensor:
    """Number the tokens, continuing from those in the cache. Only RoPE can go on past block_size."""
    start = cache["length"] if cache else 0
    end = start + ids.size(1)
    require(end <= config.block_size or (start and config.rotary), f"{end} tokens are more than block_size")
    require(start == 0 or end == start + 1, "a used cache takes 1 token")

    if cache is not None:
        cache["length"] = end
    return torch.arange(start, end, device=ids.device)


def update_kv_cache(layer: CausalSelfAttention, k: Tensor, v: Tensor, cache: dict) -> tuple:
    """Store the new keys and values, and return all that are stored. Those of earlier tokens never change."""
    new = torch.stack([k, v], dim=1)  # (B, 2, H, T, D)
    stored = cache.setdefault(layer, new)
    block_size = layer.config.block_size

    # The slots double as they fill, up to block_size. Then the newest token replaces the oldest: with RoPE, their
    # order does not matter.
    slot = (cache["length"] - k.size(2)) % block_size
    if slot == stored.size(3):
        stored = cache[layer] = F.pad(stored, (0, 0, 0, min(slot, block_size - slot)))
    stored.narrow(3, slot, k.size(2)).copy_(new)
    return stored[..., : cache["length"], :].unbind(1)


# ==== Text files and checkpoints ======================================================================================

ENCODINGS = "gb18030 or big5 (Chinese), cp932 (Japanese), cp949 (Korean), cp1251 (Russian), cp1252 (Western), utf-16"


def normalize(text: str) -> str:
    """Remove what depends on the editor: byte-order marks, CRLF and decomposed accents."""
    return unicodedata.normalize("NFC", re.sub("\r\n?", "\n", text.replace("\ufeff", "")))


def get_variant_ids(ids: dict) -> dict:
    """Let a known character stand in for those that differ from it only in quote style or in width, as ? and ？ do."""
    width_pairs = [chr(code) + chr(code + 0xFEE0) for code in range(33, 127)]
    groups = ["'‘’", '"”“', " \u3000", *width_pairs]
    return {variant: ids[known] for group in groups for known in group if known in ids for variant in group}


def read_text(path: str | Path, encoding: str = "utf-8") -> str:
    require(not os.path.isdir(path), f"{path} is a directory: use examples/prepare.py")
    try:
        text = Path(path).read_text(encoding)
        require("\0" not in text, f"NUL in position {text.find('\0')}")
    except (ValueError, LookupError) as error:
        raise ValueError(f"{path}: {error}. Give --encoding {ENCODINGS}; or see examples/prepare.py") from None
    return normalize(text)


def write_atomically(path: Path, content: bytes) -> None:
    """Write a temporary file, and rename it. A crash leaves the old file or the new one, never half of one."""
    with open(path.with_name(f".{path.name}.tmp"), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def save(path: str | Path, model: GPT, tokenizer: Tokenizer, **extra: Any) -> None:
    """Write one file that holds all that sampling needs, and loads on any device."""
    weights = getattr(model, "_orig_mod", model).state_dict()  # torch.compile wraps the model

    # Store plain Python values, since a numpy scalar would not load, and no directory of the user's.
    config = {name: kind(getattr(model.config, name)) for name, kind in get_type_hints(Config).items()}
    config |= dict(data="", out="", resume=False, overwrite=False)

    buffer = io.BytesIO()
    torch.save(dict(format=2, config=config, vocabulary=tokenizer.vocabulary, weights=weights, **extra), buffer)
    write_atomically(Path(path), buffer.getvalue())


def read_checkpoint(path: str | Path, required_key: str = "weights") -> dict:
    """Return the dict in a checkpoint file, or in the best.pt of a run's directory."""
    path = Path(path, "best.pt") if os.path.isdir(path) else Path(path)
    require(path.is_file(), f"no checkpoint at {path}: run `gpt.py train`")
    content = path.read_bytes()
    try:
        # torch.load verifies no checksum, and reads an entry that is marked as a directory as junk.
        archive = zipfile.ZipFile(io.BytesIO(content))
        require(not archive.testzip() and not any(entry.external_attr for entry in archive.infolist()), "bad checksum")

        checkpoint = torch.load(io.BytesIO(content), "cpu", weights_only=True)  # so that the file can run no code
        require(checkpoint["format"] <= 2, f"it has the newer format {checkpoint['format']}, so update gpt.py")
        require(required_key in checkpoint, f"it has no {required_key}")
        Config(**checkpoint["config"])
    except Exception as error:  # a damaged file can raise almost anything
        # torch's message for an UnpicklingError advises loading the file unsafely, so it is not passed on.
        cause = "it holds more than data" if isinstance(error, UnpicklingError) else repr(error)
        raise ValueError(f"cannot read {path}: {cause}. If it is damaged or foreign, try another checkpoint") from None
    return checkpoint


def load_weights(model: GPT, weights: dict) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:  # it names the layers that differ
        raise ValueError(f"the checkpoint has other layers: see docs/guide.md#change-a-layer. {error}") from None


def load(path: str | Path, device: str = "cpu") -> tuple[GPT, Tokenizer]:
    checkpoint = read_checkpoint(path)
    vocabulary = checkpoint["vocabulary"]
    require(max(map(len, vocabulary)) == 1, f"{path} has subwords: use the script that trained it, in examples/")

    model = GPT(Config(**checkpoint["config"]), len(vocabulary))
    load_weights(model, checkpoint["weights"])
    return model.to(get_device(device)).eval(), Tokenizer(vocabulary)


# ==== Runs: progress, the log, saving and resuming ====================================================================

# torchrun starts WORLD_SIZE processes, one for each GPU, and numbers them by RANK. Only the first prints and saves.
RANK = int(os.getenv("RANK", "0"))
WORLD_SIZE = int(os.getenv("WORLD_SIZE", "1"))

# For str.translate: removes the characters that a terminal would execute, except tab and newline.
CONTROLS = dict.fromkeys([*range(9), *range(11, 32), *range(127, 160)])


def print_status(message: str, end: str = "\n") -> None:
    if RANK == 0:
        print(message.translate(CONTROLS), end=end, file=sys.stderr)


class Run:
    """Keeps last.pt, best.pt and log.jsonl in config.out up to date. With an empty config.out, it writes nothing."""

    def __init__(self, model: GPT, tokenizer: Tokenizer, text: str, optimizer: Optimizer, scaler: Any) -> None:
        self.config = config = model.config
        self.model = model
        self.tokenizer = tokenizer
        self.scaler = scaler
        self.moments = optimizer.moments
        self.checksum = zlib.crc32(text.encode())
        self.writes_files = config.out and RANK == 0
        self.step = 0  # of the latest evaluation
        self.log: list = []
        if config.resume:
            self.restore(read_checkpoint(Path(config.out, "last.pt"), "log"))

        # Losses are logged per character, so that they compare between tokenizers.
        train_text, val_text = split_text(text)
        self.train_ids = tokenizer.encode(train_text)
        self.val_ids = tokenizer.encode(val_text)
        self.train_scale = len(self.train_ids) / len(train_text)
        self.val_scale = len(self.val_ids) / len(val_text)

        self.is_foreign = is_foreign(self.val_ids, self.train_ids, len(tokenizer.vocabulary))
        if config.resume:
            self.save_best_and_log()  # in case the run was killed just after saving last.pt

        epochs = config.steps * count_step_tokens(config) / len(self.train_ids)
        print_status(f"{len(text):,} characters, from {text[:40]!r}; vocabulary {len(tokenizer.vocabulary)}")
        print_status(f"{config}\n{sum(map(torch.numel, model.parameters())):,} parameters, {epochs:.2f} epochs")
        if epochs < 1:
            print_status(f"This reads {epochs:.1%} of the text. --steps {config.steps / epochs:.0f} would read it all.")
        if self.is_foreign:
            print_status("The last tenth is unlike the rest, so val_loss ranks nothing: the latest model is kept.")
        self.start_time = time()

    def restore(self, checkpoint: dict) -> None:
        for name in ("preset", "n_layer", "n_head", "n_embd", "block_size", *REFINEMENTS):
            require(getattr(self.config, name) == checkpoint["config"][name], f"resuming cannot change {name}")
        require(self.checksum == checkpoint["checksum"], "the text changed: see examples/finetune.py")
        self.log = checkpoint["log"]
        self.step = self.log[-1]["step"]
        require(self.config.steps >= self.step, f"steps must be at least {self.step}, which the run has taken")

        load_weights(self.model, checkpoint["weights"])
        for moments, saved_moments in zip(self.moments, checkpoint["moments"], strict=True):
            moments.copy_(saved_moments)
        self.scaler.load_state_dict(checkpoint["scaler"] or self.scaler.state_dict())  # only fp16 saves a state

    def show_progress(self, step: int) -> None:
        """In a terminal or a notebook, print a line that the next one overwrites."""
        seconds_left = (time() - self.start_time) / (step - self.step) * (self.config.steps - step)
        if sys.stderr.isatty() or "ipykernel" in sys.modules:
            print_status(f"step {step}/{self.config.steps}, {seconds_left:.0f} s left  ", end="\r")

    def record(self, step: int, loss_sum: float, val_loss: float, grad_norm: Tensor) -> None:
        """Log an evaluation and save, unless the model has diverged."""
        # A loss of 20 is far worse than guessing. NaN fails both comparisons too.
        if not (val_loss < 20 or evaluate(self.model, self.train_ids) < 20):
            raise FloatingPointError(f"training diverged by step {step}: lower lr")

        step_count = step - self.step
        seconds = time() - self.start_time
        entry = dict(step=step, train_loss=loss_sum / step_count * self.train_scale, val_loss=val_loss * self.val_scale)
        entry["grad_norm"] = grad_norm.nan_to_num(-1, -1).item()
        entry["tokens_per_s"] = int(step_count * count_step_tokens(self.config) / seconds)
        entry["seconds"] = seconds + (self.log[-1]["seconds"] if self.log else 0)
        if grad_norm.is_cuda:
            entry |= dict(vram_mb=cuda.memory_allocated() // 2**20, vram_peak_mb=cuda.max_memory_allocated() // 2**20)

        self.log.append(entry)
        self.save()
        columns = "".join(f"{name} {round(entry[name], 4)}  " for name in entry)
        print_status(columns + "saved for --resume" if self.config.out else columns)
        self.step = step
        self.start_time = time()

    def save(self) -> None:
        """last.pt comes first, since resuming can derive the other two files from it."""
        if self.writes_files:
            state = dict(data=os.path.abspath(self.config.data), checksum=self.checksum, log=self.log)
            state |= dict(moments=self.moments, scaler=self.scaler.state_dict())
            save(Path(self.config.out, "last.pt"), self.model, self.tokenizer, **state)
        self.save_best_and_log()

    def save_best_and_log(self) -> None:
        if self.writes_files:
            if find_best(self.log, self.is_foreign) is self.log[-1]:
                save(Path(self.config.out, "best.pt"), self.model, self.tokenizer)
            Path(self.config.out, "log.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in self.log))

    def print_best(self) -> None:
        best = find_best(self.log, self.is_foreign)
        print_status(f"{'Kept' if self.is_foreign else 'Best'} val_loss {best['val_loss']:.4f}, at step {best['step']}")


def is_foreign(val_ids: Tensor, train_ids: Tensor, vocab_size: int) -> bool:
    """Are the validation tokens rarer than average in the training text? Those of another script are."""
    counts = train_ids.bincount(minlength=vocab_size) + 1.0
    return bool((counts / counts.mean()).log()[val_ids.long()].mean() < -0.1)  # ordinary texts give 0.3 or more


def find_best(log: list[dict], is_foreign: bool) -> dict:
    """A foreign text's loss rises as the model learns. So take the latest model, unless even its train_loss rose."""
    if is_foreign:
        return min(log[-1], log[0], key=lambda entry: entry["train_loss"])
    return min(reversed(log), key=lambda entry: entry["val_loss"])


# ==== Settings: their limits, the presets, and the rule that fits a preset to a text ==================================

ACCEPTED_TYPES: dict = {int: Integral, float: Real, str: str | Path}
MAXIMUM = dict(n_layer=256, n_embd=8192, block_size=65536, batch_size=65536, grad_accum=4096, dropout=0.99, top_p=1)
REFINEMENTS: dict = dict(rotary=True, qk_norm=True, token_shift=True, relu=True, muon=True)


def check_fields(settings: Any) -> None:
    """Refuse a field of a Config or a Sampling that has the wrong type, or is out of range."""
    for name, kind in get_type_hints(type(settings)).items():
        value = getattr(settings, name)
        require(isinstance(value, ACCEPTED_TYPES.get(kind, kind)), f"{name} {value!r} is not a {kind}")
        low = 1 if kind is int and name not in ("seed", "top_k", "max_new_tokens") else 0
        high = MAXIMUM.get(name, 1e19)
        require(kind not in (int, float) or low <= value <= high, f"{name} {value} is outside {low} to {high}")


def check_config(config: Config) -> None:
    check_fields(config)
    require(config.precision in ("auto", "fp32", "tf32", "bf16", "fp16"), f"precision {config.precision} is unknown")

    parameter_count = count_block_parameters(config)
    require(parameter_count <= 4e9, f"n_layer and n_embd give {parameter_count:,} parameters; the limit is 4 billion")

    D, remainder = divmod(config.n_embd, config.n_head)
    require(remainder == 0, f"n_embd {config.n_embd} is not a multiple of n_head {config.n_head}")
    require(D % 2 == 0 or not config.rotary, f"n_embd / n_head is {D}, but rotary needs an even number")


def count_step_tokens(config: Config) -> int:
    return config.grad_accum * config.batch_size * config.block_size * WORLD_SIZE


def count_block_parameters(config: Config) -> int:
    return 12 * config.n_layer * config.n_embd**2


# The steps and batch sizes of `fast` and `large` suit a text of a million characters.
PRESETS = {"textbook": Config(precision="fp32")}
PRESETS["fast"] = Config(preset="fast", **REFINEMENTS, n_head=2, block_size=128, batch_size=16, steps=1320, eps=1e-4)
LARGE_SHAPE: dict = dict(n_layer=6, n_head=6, n_embd=384, block_size=256)
PRESETS["large"] = Config(preset="large", **REFINEMENTS, **LARGE_SHAPE, batch_size=64, steps=1900, eps=1e-5)


def configure(text: str, preset: str = "fast", **flags: Any) -> Config:
    """Return a preset's settings, fitted to this text. Flags override them. The constants are empirical."""
    require(preset in PRESETS, f"preset {preset} is not fast, textbook or large")
    base = PRESETS[preset]
    if preset == "textbook":
        return replace(base, **flags)

    # A tenth of the text gets 0.4 of the batch: noisy gradients delay memorizing.
    length = len(text) or 1
    batch_size: Any = round(base.batch_size * min(length / 1e6, 1) ** 0.4) or 1
    config = replace(base, **{"batch_size": batch_size} | flags)

    # A tenth of the text gets a fifth of the tokens, and so twice the epochs (passes over the text). Below 30,000
    # characters, more epochs would only memorize, so `shortness` cancels that growth. Past 4 million,
    # a run grows no longer.
    shortness = max(1, 30_000 / length) ** 0.33
    token_budget = base.steps * base.batch_size * base.block_size * min(length / 1e6, 4) ** 0.67 / shortness

    # A smaller step than the default gets more steps, but a larger one does not get fewer.
    steps = flags.get("steps", math.ceil(token_budget / min(count_step_tokens(config), batch_size * base.block_size)))
    epochs = steps * count_step_tokens(config) / length

    # A model memorizes sooner with more epochs, more parameters for each character, and more distinct characters.
    # Weight decay grows as the square root, the cube root and the fourth root of these. The last counts for more in a
    # short text, where most characters of a large alphabet occur only once or twice.
    capacity = count_block_parameters(config) / length
    decay = 0.0636 * epochs**0.5 * capacity**0.33 * (len(set(text[: 10**6])) / 10) ** (shortness / 4)

    # Dropout is 0.1 from 5 epochs, 0.2 from 20, 0.3 from 45 and 0.4 from 80. A model with under 5 parameters for each
    # character can memorize little, so its epochs count for far less.
    effective_epochs = epochs * min(capacity / 5, 1) ** 3
    dropout = min(int((effective_epochs / 5) ** 0.5), 4) / 10

    # A run has five evaluations, or one in two epochs.
    scaled = dict(steps=steps, dropout=dropout, eval_every=min(math.ceil(steps / max(epochs / 2, 5)), 500))
    scaled |= dict(weight_decay=round(min(max(decay, 0.05), 15), 2), lr=0.015 if config.muon else 0.002)
    return replace(config, **scaled | flags)


# ==== Hardware: devices, precision, several processes and the CUDA graph ==============================================


def can_compute_on(device: str) -> bool:
    """Run one kernel, since torch also counts a GPU whose driver or card is too old for it."""
    try:
        return bool(torch.ones(1, device=device))
    except Exception:  # each kind of device fails with its own class
        return False


def get_device(name: str) -> torch.device:
    if name == "auto" and WORLD_SIZE > 1:  # all processes have to make the same choice
        name = "cuda" if cuda.is_available() else "cpu"
    elif name == "auto":
        name = next(filter(can_compute_on, ["cuda", "mps", "cpu"]))  # mps is Apple's GPU
    if name == "cuda":
        name = f"cuda:{os.getenv('LOCAL_RANK', '0')}"

    require(can_compute_on(name), f"device {name} does not work. A GPU needs a CUDA build of torch that supports it")
    return torch.device(name)


def seed_device(device: torch.device, seed: int) -> None:
    """torch.manual_seed would seed every kind of device, and take 0.6 ms."""
    generator: Any = torch.default_generator if device.type == "cpu" else torch.get_device_module(device)
    generator.manual_seed(seed)


def lock_directory(directory: str) -> ExitStack:
    """Keep a second run out. The operating system releases the lock if this process is killed."""
    stack = ExitStack()
    try:
        stack.enter_context(FileLock(f"{directory}/.lock{RANK}", timeout=0))
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        print_status(f"no lock, since the file system of {directory} has none: start no second run there")
    return stack


def acquire_resources(config: Config, device: torch.device) -> ExitStack:
    """Take the device and the run's directory. Leaving the returned context undoes all of it."""
    with ExitStack() as stack:
        stack.enter_context(torch.accelerator.device_index(device.index))

        if config.out:
            stack.enter_context(lock_directory(config.out))
            if config.resume == config.overwrite and any(Path(config.out).glob("*.pt")):
                advice = "set resume=True or overwrite=True (--resume or --overwrite), or choose another out (--out)"
                raise FileExistsError(f"{config.out} holds a run: {advice}")

        # These settings are global to the process.
        for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "tf32" if config.precision == "tf32" else "ieee"

        if WORLD_SIZE > 1:
            distributed.init_process_group("gloo" if device.type == "cpu" else "nccl")
            stack.callback(distributed.destroy_process_group)
        return stack.pop_all()


def set_up_precision(name: str, device: torch.device) -> tuple:
    """Return the autocast context and the loss scaler. 16 bits are faster only on hardware that was built for them."""
    if name == "auto" and device.type == "cuda":
        name = "bf16" if cuda.is_bf16_supported(including_emulation=False) else "fp16"
    elif name == "auto":
        has_bf16 = any(map(torch.cpu.get_capabilities().get, ["avx512_bf16", "amx_bf16"]))
        name = "bf16" if device.type == "cpu" and has_bf16 else "fp32"
    print_status(f"training on {device} in {name}")

    # A CUDA graph has to record each cast, so autocast must not cache them.
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(name)
    autocast = torch.autocast(device.type, dtype, enabled=bool(dtype), cache_enabled=False)
    return autocast, torch.amp.GradScaler(device.type, enabled=name == "fp16")


def wrap_model(model: GPT) -> Any:
    """Under torchrun, each process reads its own batches, and DistributedDataParallel averages their gradients."""
    wrapped_model = nn.parallel.DistributedDataParallel(model) if WORLD_SIZE > 1 else model
    return torch.compile(wrapped_model) if model.config.compile else wrapped_model


def capture_graph(function: Callable) -> Callable:
    """Python launches kernels more slowly than a GPU runs them. A CUDA graph replays them all with one launch."""
    cuda.synchronize()
    with cuda.stream(cuda.Stream()):
        function()  # a warm-up, since lazy initialization cannot be captured
        try:
            with cuda.graph(graph := cuda.CUDAGraph(), stream=cuda.current_stream()):
                function()
            return graph.replay
        except RuntimeError as error:
            print_status(f"no CUDA graph: {error!r:.99}")

            # A failed capture leaves the generator in capture mode.
            generator = cuda.default_generators[cuda.current_device()]
            generator.graphsafe_set_state(generator.clone_state())
            return function


# ==== Command line ====================================================================================================


def read_inputs(data: list, out: str = Config.out, **flags: Any) -> tuple[str, Config]:
    """Return the text and the config that train's flags name. A resumed run's settings stand in for missing flags."""
    require(out and len(data) < 2, "give one --out and one --data, or join texts with examples/prepare.py")
    if flags.get("resume"):
        checkpoint = read_checkpoint(Path(out, "last.pt"), "log")
        flags = checkpoint["config"] | flags
        data = data or [checkpoint["data"]]

    flags |= dict(data=data[0] if data else Config.data, out=out)
    text = read_text(flags["data"], flags.get("encoding", "utf-8"))
    return text, configure(text, **flags)


def run_train(**flags: Any) -> None:
    text, config = read_inputs(**flags)
    tokenizer = load(Path(config.out, "last.pt"))[1] if config.resume else Tokenizer(text)
    model = GPT(config, len(tokenizer.vocabulary))
    train(model, tokenizer, text)
    print_status(generate(model, tokenizer, [""], Sampling(200))[0])
    print_status(f"Next: sample --checkpoint {config.out}")


def run_sample(checkpoint: str, device: str, **flags: Any) -> None:
    print_samples(partial(stream, *load(checkpoint, device)), **flags)


def print_samples(stream_rows: Callable, prompt: str, num_samples: int, stop: str = "", **flags: Any) -> None:
    require(1 <= num_samples <= 1024, f"num_samples {num_samples} is outside 1 to 1024")
    seed = flags.pop("seed", random.getrandbits(64))
    stop = stop.replace(r"\n", "\n")
    settings = [Sampling(seed=seed + row * 2**64, stop=stop, **flags) for row in range(num_samples)]

    # The first sample appears as it is generated, and the others at the end.
    hidden = CONTROLS if sys.stdout.isatty() else {}
    texts = [prompt] * num_samples
    for output in stream_rows([prompt] * num_samples, settings):
        for row, token in output.items():
            texts[row] += token or ""
        print(texts[0].translate(hidden), end="", flush=True)
        texts[0] = ""
    print("\n---\n".join(texts).translate(hidden), flush=True)


def add_flags(parser: ArgumentParser, defaults: Any) -> None:
    """Add a flag for each field of a Config or a Sampling. A flag that is not given stays out of the result."""
    for field in fields(defaults):
        kind, description = get_args(field.type)
        options: dict = dict(type=int if kind == int | None else kind, default=SUPPRESS)
        if kind is bool:
            options = dict(action=BooleanOptionalAction, default=SUPPRESS)
        if field.name == "data":  # by default, argparse would silently keep only the last of several texts
            options = dict(action="append", default=[])
        help_text = f"{description} [{getattr(defaults, field.name)}]"
        parser.add_argument("--" + field.name.replace("_", "-"), help=help_text, **options)


def build_parser() -> tuple:
    """Return the parser, and its subcommands."""
    parser = ArgumentParser()
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("train", help="train a model", epilog="The defaults suit a million characters.")
    command.set_defaults(run=run_train)
    add_flags(command, configure("a" * 10**6))

    command = commands.add_parser("sample", help="continue a prompt")
    command.set_defaults(run=run_sample)
    command.add_argument("--checkpoint", default="out/best.pt", help="a file, or a run's directory [%(default)s]")
    command.add_argument("--prompt", default="", help="the text to continue")
    command.add_argument("--num-samples", type=int, default=1, help="how many continuations to generate [1]")
    command.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps [auto]")
    add_flags(command, Sampling())
    return parser, commands


def run_command(parser: ArgumentParser) -> None:
    """Call the parsed command's `run` with its flags, and turn the errors that a user can mend into one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # in a notebook, it is not
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        flags = vars(parser.parse_args())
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
        # The CPU's allocator has no exception class of its own.
        if re.search("MemoryError|(out of|allocate|enough) memory", repr(error)):
            sys.exit("error: out of memory: lower --batch-size or --n-embd, or on a GPU give --no-cuda-graph")
        raise


# Pasted into a notebook's cell, this code has no __file__, and only defines its names.
if __name__ == "__main__" and "__file__" in globals():
    run_command(build_parser()[0])
