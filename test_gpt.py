"""How to prove that a GPT is right. The tests follow gpt.py's order, and each name states a fact.

A falling loss proves little: a model whose mask leaks learns faster than a correct one. So each part is compared with
something independent: a formula, torch's or transformers' own version, or an uninterrupted run.
"""

import ast
import asyncio
import codecs
import contextlib
import copy
import errno
import io
import json
import math
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from unittest.mock import DEFAULT, MagicMock, patch

import gguf
import httpx2
import nbclient
import nbformat
import numpy as np
import onnx.reference
import openai
import pytest
import torch
import torch.nn.functional as F
import transformers
from fastapi.testclient import TestClient
from hypothesis import given, settings, strategies
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.convert_slow_tokenizer import bytes_to_unicode

import adapters
import batch
import bpe
import chat
import common
import decoding
import evaluate
import export
import finetune
import gpt
import gpt2
import gqa
import items
import llama
import lora
import models
import moe
import openai_api
import prepare
import serve
import visualize
from language_model import LanguageModel

ROOT = Path(__file__).parent
CORPUS = gpt.read_text(ROOT / "input.txt")
ENGLISH = CORPUS[:6000]
CHINESE = "春眠不觉晓，处处闻啼鸟。\n夜来风雨声，花落知多少？\n" * 40
TOKENIZER = gpt.Tokenizer(ENGLISH)
V = len(TOKENIZER.vocabulary)
CPU = torch.device("cpu")
TINY = dict(n_layer=2, n_head=2, n_embd=16, block_size=8, batch_size=8, steps=4, eval_every=2)
TINY_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in TINY.items()] + ["--device=cpu"]
both_presets = pytest.mark.parametrize("preset", ["textbook", "fast"])
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=50)

# The models here are tiny, and the threads of concurrent processes only slow each other.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.pop("GPT_API_KEY", None)
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("input.txt").write_text(ENGLISH, "utf-8")


def build_model(preset="fast", text=ENGLISH, **flags):
    flags = TINY | dict(device="cpu", precision="fp32", dropout=0.0) | flags
    torch.manual_seed(0)  # for randomize_weights
    return gpt.GPT(gpt.configure(text, preset, **flags), len(set(text)))


def randomize_weights(model):
    """Give it large random weights. Near zero, attention is uniform and most faults stay hidden."""
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model.eval()


def make_ids(*shape):
    return torch.randint(V, shape, generator=torch.Generator().manual_seed(1))


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def run_gpt():
    gpt.run_command(gpt.build_parser()[0])


def run_main(main, *arguments, terminal=False):
    """Run a script's main in this process. Return (its error or None, stdout, stderr)."""
    stdout = io.TextIOWrapper(io.BytesIO(), "utf-8", newline="")
    stdout.isatty = lambda: terminal
    stderr = io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            with patch("sys.argv", ["script", *map(str, arguments)]):
                error = main()
        except SystemExit as system_exit:
            error = system_exit.code
    stdout.seek(0)
    return error, stdout.read(), stderr.getvalue()


def get_parameter_name(flag):
    return flag.removeprefix("--").removeprefix("no-").split("=")[0].replace("-", "_")


def run_train(*flags):
    """Run `gpt.py train` at a tiny size. Return its error message, or None."""
    return run_main(run_gpt, "train", *TINY_FLAGS, *flags)[0]


def run_resume(*flags):
    return run_main(run_gpt, "train", "--resume", *flags)[0]


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180, **options)


def get_environment(**variables):
    """Return this process's environment, with the project added to PYTHONPATH."""
    paths = [str(ROOT), str(ROOT / "examples"), *filter(None, [os.getenv("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | variables


def load_weights(path="out/last.pt"):
    return gpt.read_checkpoint(path)["weights"]


def read_log(directory="out"):
    return [json.loads(line) for line in Path(directory, "log.jsonl").read_text().splitlines()]


def snapshot_files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*") if path.name != ".lock0"}


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "best.pt"
    gpt.save(path, randomize_weights(build_model()), TOKENIZER)
    return path


def generate_text(checkpoint, prompt, **sampling):
    return gpt.generate(*gpt.load(checkpoint), [prompt], gpt.Sampling(**sampling))[0]


# ==== Configuration ===================================================================================================
def make_text(length, vocab_size):
    return ("".join(chr(0x4E00 + index) for index in range(vocab_size)) * (length // vocab_size + 1))[:length]


@pytest.mark.parametrize(
    "length, vocab_size, expected",  # batch, steps, weight decay and dropout of the runs in docs/benchmarks.md
    [
        (30_000, 64, (4, 504, 0.87, 0.1)),
        (29_265, 2579, (4, 492, 2.24, 0.1)),
        (10_000, 1292, (3, 224, 4.52, 0.1)),
        (200_000, 96, (8, 899, 0.38, 0)),
        (855_342, 4532, (15, 1269, 0.48, 0)),
        (1_115_394, 65, (16, 1421, 0.15, 0)),
    ],
)
def test_the_scaling_rule_gives_the_benchmarked_settings(length, vocab_size, expected):
    config = gpt.configure(make_text(length, vocab_size))
    assert (config.batch_size, config.steps, config.weight_decay, config.dropout) == expected


@pytest.mark.parametrize("preset", ["fast", "large"])
def test_a_shorter_text_gets_fewer_steps_and_more_regularization(preset):
    short = gpt.configure(make_text(30_000, 65), preset)
    long = gpt.configure(make_text(20_000_000, 65), preset)
    assert short.steps < long.steps and short.batch_size < long.batch_size
    assert short.weight_decay > long.weight_decay and short.dropout > long.dropout


@pytest.mark.parametrize("length", [90, 1290, 3000, 10_000, 29_000])
def test_the_real_length_of_a_short_text_counts(length):
    config = gpt.configure(make_text(length, 65), block_size=8)
    assert config.steps * config.batch_size * config.block_size / length == pytest.approx(8.6, abs=0.1)
    assert gpt.configure(make_text(length + 2000, 65)).weight_decay < config.weight_decay <= 15


@pytest.mark.parametrize(
    "length, flags, expected",
    [(40_000, dict(n_layer=1, n_embd=32, batch_size=96), 0), (30_000, dict(n_layer=2, n_embd=64, steps=3000), 0.1)],
)
def test_a_small_model_gets_little_dropout_however_many_epochs(length, flags, expected):
    assert gpt.configure(CORPUS[:length], **flags).dropout == expected
    assert gpt.configure(CORPUS[:length], **flags | dict(n_layer=4, n_embd=128)).dropout >= 0.3


def test_too_many_parameters_are_refused_before_any_is_allocated():
    with patch("gpt.GPT", side_effect=AssertionError):
        assert "206,158,430,208 parameters; the limit is 4 billion" in run_train("--n-layer=256", "--n-embd=8192")


def test_the_large_preset_on_a_million_characters_has_its_documented_settings():
    config = gpt.configure(make_text(1_115_394, 65), "large")
    assert (config.batch_size, config.steps, config.weight_decay, config.dropout) == (64, 2045, 1.17, 0.2)


@pytest.mark.parametrize("flags", [dict(batch_size=64), dict(grad_accum=16), dict(block_size=2048), dict()])
def test_a_larger_step_keeps_the_step_count_and_gets_more_regularization(flags, monkeypatch):
    default = gpt.configure(CORPUS[:30_000])
    monkeypatch.setattr(gpt, "WORLD_SIZE", 1 if flags else 16)
    config = gpt.configure(CORPUS[:30_000], **flags)
    assert config.steps == default.steps
    assert (config.weight_decay, config.dropout) == (pytest.approx(4 * default.weight_decay, abs=0.03), 0.4)


def test_a_smaller_step_keeps_the_token_count():
    default = gpt.configure(CORPUS)
    assert gpt.configure(CORPUS, batch_size=4).steps == pytest.approx(4 * default.steps, abs=4)
    assert gpt.configure(CORPUS, batch_size=8, grad_accum=2) == replace(default, batch_size=8, grad_accum=2)


@pytest.mark.parametrize("flags", [dict(steps=10_000), dict(n_layer=16), dict(n_embd=512)])
def test_more_epochs_or_parameters_get_more_weight_decay(flags):
    assert gpt.configure(CORPUS, **flags).weight_decay > 1.4 * gpt.configure(CORPUS).weight_decay


def test_adamw_gets_its_own_learning_rate():
    assert (gpt.configure(ENGLISH).lr, gpt.configure(ENGLISH, muon=False).lr) == (0.015, 0.002)


@pytest.mark.parametrize("preset", ["textbook", "fast", "large"])
def test_a_flag_overrides_the_preset_and_the_scaling(preset):
    flags = dict(steps=7, batch_size=3, lr=0.5, weight_decay=0.0, dropout=0.3, eval_every=6, rotary=False)
    assert flags.items() <= vars(gpt.configure(ENGLISH, preset, **flags)).items()


def test_the_textbook_preset_is_not_scaled():
    assert gpt.configure(ENGLISH, "textbook") == gpt.configure(CHINESE, "textbook") == gpt.Config(precision="fp32")


@pytest.mark.parametrize(
    "flags",
    ["--n-embd=100 --n-head=3", "--n-embd=6", "--n-head=0", "--steps=0", "--batch-size=-1", "--dropout=2", "--lr=nan"]
    + ["--lr=inf", "--precision=fp8", "--device=tpu", "--device=cuda:99", "--preset=huge", "--eval-every=0"]
    + ["--block-size=5000", "--encoding=klingon", "--n-layer=100000", "--n-embd=100000", "--batch-size=100000000"]
    + ["--data=input.txt --data=input.txt"],
)
def test_a_bad_setting_is_refused_by_name_and_changes_no_file(flags):
    run_train()
    before = snapshot_files()
    for destination in ("--overwrite", "--out=new"):
        assert get_parameter_name(flags) in run_train(destination, *flags.split())
    assert snapshot_files() == before


@pytest.mark.parametrize("setting", [dict(n_layer=2.9), dict(rotary="false"), dict(lr="0.1"), dict(out=None)], ids=str)
def test_a_value_of_the_wrong_type_is_refused_and_never_converted(setting):
    [(name, value)] = setting.items()
    with pytest.raises(ValueError, match=f"{name} {value!r} is not"):
        gpt.Config(**setting)


# ==== Tokenizer =======================================================================================================
@seeded
@given(strategies.text())
def test_decoding_inverts_encoding(text):
    tokenizer = gpt.Tokenizer(gpt.normalize(text))
    assert tokenizer.decode(tokenizer.encode(text)) == gpt.normalize(text)


@seeded
@given(strategies.lists(strategies.integers(0, 2999)), strategies.sampled_from([256, 257, 3000]))
def test_encoding_inverts_decoding_at_any_vocabulary_size(ids, size):
    tokenizer = gpt.Tokenizer(make_text(size, size))
    ids = [index % size for index in ids] + [size - 1]
    assert tokenizer.encode(tokenizer.decode(ids)).tolist() == ids


def test_an_id_is_an_index_in_the_sorted_vocabulary_however_long_the_text():
    assert gpt.Tokenizer("banana").encode("nab" * 400_001).tolist() == [2, 0, 1] * 400_001


def test_unknown_characters_are_all_named():
    with pytest.raises(ValueError, match=r"'你好\\ud800'"):
        TOKENIZER.encode("Romeo 你好\ud800")


@pytest.mark.parametrize(
    "text, prompt, expected",
    [
        ("‘Alice didn’t’", "Alice didn't", "Alice didn’t"),
        ("好吗？", "好吗?", "好吗？"),
        ("a 'b', 1", "‘b’，　１", "'b', 1"),
        ("“好”", '"好', "“好"),
        ("?？'’", "?？'’", "?？'’"),
    ],
)
def test_an_unknown_character_maps_to_a_known_one_of_another_width_or_quote_style(text, prompt, expected):
    tokenizer = gpt.Tokenizer(text)
    assert tokenizer.decode(tokenizer.encode(prompt)) == expected


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("byte_order_mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_line_endings_a_byte_order_mark_and_unicode_form_change_nothing(newline, byte_order_mark, form):
    text = "Café\nnaïve 한글\n"
    content = byte_order_mark + unicodedata.normalize(form, text).replace("\n", newline).encode()
    Path("text").write_bytes(content)
    assert gpt.read_text("text") == text
    assert gpt.Tokenizer(text).decode(gpt.Tokenizer(text).encode(content.decode())) == text


@pytest.mark.parametrize(
    "text, encoding",
    [(CHINESE, "gbk"), (CHINESE, "utf-16"), (ENGLISH, "utf-16-le"), ("é" + ENGLISH, "cp1252")],
    ids=["gbk", "utf-16", "utf-16-le", "cp1252"],
)
def test_another_encoding_is_refused_until_named_and_then_trains_like_utf8(text, encoding):
    Path("utf8").write_bytes(text.encode())
    Path("other").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert "--encoding" in run_train("--data=other")
    assert not run_train("--data=other", "--encoding", encoding)
    assert not run_train("--data=utf8", "--out=expected")
    assert_close(load_weights(), load_weights("expected/last.pt"), 0)


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "0 characters are too few"),
        (b"abcde" * 100, "500 characters are too few"),
        (b"a\0b" * 500, "NUL in position 1.*prepare.py"),
        (
            codecs.BOM_UTF8 + b"a" * 700 + "日本".encode("cp932"),
            r"position 703.*cp932 \(Japanese\).*utf-16.*prepare.py",
        ),
    ],
    ids=["empty", "short", "nul", "shift-jis"],
)
def test_a_file_that_cannot_be_trained_on_is_refused_with_the_cause(content, cause):
    Path("text").write_bytes(content)
    assert re.search(cause, run_train("--data=text", "--block-size=64"))
    assert not Path("out").exists()


@pytest.mark.parametrize("path, cause", [(".", "directory.*prepare.py"), ("missing.txt", "No such file.*missing.txt")])
def test_a_directory_or_a_missing_file_gets_no_advice_about_encodings(path, cause):
    error = run_train("--data", path)
    assert re.search(cause, error) and "encoding" not in error


# ==== Model ===========================================================================================================
# The reference: the same model again, from the formulas, on lists of Python floats.
def compute_dot_product(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def add_vectors(a, b):
    return [x + y for x, y in zip(a, b, strict=True)]


def multiply_matrix_vector(matrix, vector):
    return [compute_dot_product(row, vector) for row in matrix]


def apply_layer_norm(x, gains=None):
    mean = sum(x) / len(x)
    deviation = math.sqrt(sum((a - mean) ** 2 for a in x) / len(x) + 1e-5)
    return [(a - mean) / deviation * gain for a, gain in zip(x, gains or [1] * len(x), strict=True)]


def apply_softmax(scores):
    exponentials = [math.exp(score - max(scores)) for score in scores]
    return [exponential / sum(exponentials) for exponential in exponentials]


def rotate_pairs(x, position):
    half = len(x) // 2
    rotated = list(x)
    for i in range(half):  # channels i and i + half are a point in a plane
        angle = position / 10_000 ** (i / half)
        rotated[i] = x[i] * math.cos(angle) - x[i + half] * math.sin(angle)
        rotated[i + half] = x[i] * math.sin(angle) + x[i + half] * math.cos(angle)
    return rotated


def compute_reference_norm(xs, weights, name):
    xs = [apply_layer_norm(x, weights[f"{name}.weight"]) for x in xs]
    mix = weights.get(f"{name}.mix")
    if not mix:
        return xs
    pairs = zip(xs, [[0] * len(mix), *xs], strict=False)
    return [[(1 - m) * a + m * b for m, a, b in zip(mix, *pair, strict=True)] for pair in pairs]


def compute_reference_attention(qkv, config):
    C = config.n_embd
    D = C // config.n_head
    outputs = [[] for _ in qkv]
    for head in range(0, C, D):
        q, k, v = ([x[offset + head : offset + head + D] for x in qkv] for offset in (0, C, 2 * C))
        if config.qk_norm:
            q, k = ([apply_layer_norm(x) for x in xs] for xs in (q, k))
        if config.rotary:
            q, k = ([rotate_pairs(x, t) for t, x in enumerate(xs)] for xs in (q, k))
        for t in range(len(qkv)):
            window = range(max(0, t + 1 - config.block_size), t + 1)
            weights = apply_softmax([compute_dot_product(q[t], k[s]) / math.sqrt(D) for s in window])
            outputs[t] += [compute_dot_product(weights, [v[s][d] for s in window]) for d in range(D)]
    return outputs


def compute_reference_logits(model, ids):
    config = model.config
    weights = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    xs = [weights["tokens.weight"][index] for index in ids]
    if not config.rotary:
        xs = [add_vectors(x, weights["positions.weight"][t]) for t, x in enumerate(xs)]
    for block in (f"blocks.{index}." for index in range(config.n_layer)):
        normalized = compute_reference_norm(xs, weights, block + "norm1")
        qkv = [multiply_matrix_vector(weights[block + "attention.qkv.weight"], x) for x in normalized]
        for t, y in enumerate(compute_reference_attention(qkv, config)):
            xs[t] = add_vectors(xs[t], multiply_matrix_vector(weights[block + "attention.out.weight"], y))
        for t, x in enumerate(compute_reference_norm(xs, weights, block + "norm2")):
            hidden = multiply_matrix_vector(weights[block + "mlp.0.weight"], x)
            hidden = [max(0, a) if config.relu else a * (1 + math.erf(a / 2**0.5)) / 2 for a in hidden]
            xs[t] = add_vectors(xs[t], multiply_matrix_vector(weights[block + "mlp.2.weight"], hidden))
    xs = [apply_layer_norm(x, weights["norm.weight"]) for x in xs]
    return torch.tensor([multiply_matrix_vector(weights["tokens.weight"], x) for x in xs])


# On a CPU, float32 takes the fused kernel and any other type takes compute_attention.
both_kernels = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


@pytest.mark.parametrize("query_count", [1, 7])
def test_the_attention_formula_equals_the_fused_kernel(query_count):
    q, k, v = torch.randn(3, 2, 4, 7, 8)
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, :, -query_count:]
    assert_close(gpt.compute_attention(q[:, :, -query_count:], k, v), expected)


@both_presets
@both_kernels
def test_the_forward_pass_equals_the_formulas(preset, dtype):
    model = randomize_weights(build_model(preset)).to(dtype)
    ids = make_ids(2, 8)
    assert_close(model(ids).float(), torch.stack([compute_reference_logits(model, row) for row in ids.tolist()]))


@pytest.mark.parametrize("option", ["rotary", "token_shift", "qk_norm", "relu"])
def test_each_option_works_alone(option):
    model = randomize_weights(build_model("textbook", **{option: True}))
    ids = make_ids(1, 8)
    assert_close(model(ids)[0], compute_reference_logits(model, ids[0].tolist()))


@both_presets
@both_kernels
def test_changing_a_later_token_leaves_earlier_logits_unchanged(preset, dtype):
    model = randomize_weights(build_model(preset)).to(dtype)
    ids = make_ids(1, 8)
    changed = ids.clone()
    changed[0, 5] = (ids[0, 5] + 1) % V
    assert torch.equal(model(ids)[0, :5], model(changed)[0, :5])
    assert not torch.allclose(model(ids)[0, 6], model(changed)[0, 6])


@both_presets
def test_an_untrained_model_scores_like_guessing(preset):
    assert gpt.compute_loss(build_model(preset), make_ids(64, 9)).item() == pytest.approx(math.log(V), abs=0.05)


@pytest.mark.parametrize("layer", ["attention", "mlp"])
def test_dropout_applies_to_each_layers_output(layer):
    block = build_model().blocks[0]
    for name in ("attention", "mlp"):
        output = torch.full([4, 8, 16], float(name == layer))
        block.get_submodule(name).forward = lambda *_, output=output: output
    assert block(torch.zeros(4, 8, 16), None, None, 0.5).unique().tolist() == [0, 2]


def test_dropout_applies_to_the_embeddings():
    model = build_model(dropout=0.5)
    inputs = []
    model.blocks[0].register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    model(make_ids(16, 8))
    assert (inputs[0] == 0).float().mean().item() == pytest.approx(0.5, abs=0.05)


def test_the_model_accepts_the_tokenizers_output():
    model = randomize_weights(build_model())
    ids = TOKENIZER.encode("Romeo")[None]
    assert torch.equal(model(ids), model(ids.long()))


def test_the_seed_alone_decides_the_weights():
    results = []
    for global_seed, seed in [(1, 5), (2, 5), (1, 6)]:
        torch.manual_seed(global_seed)
        model = gpt.GPT(gpt.configure(ENGLISH, **TINY, seed=seed, dropout=0.1, out="", device="cpu"), V)
        gpt.train(model, TOKENIZER, ENGLISH)
        results.append(torch.nn.utils.parameters_to_vector(model.parameters()))
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])


@both_presets
def test_more_tokens_than_the_model_can_take_are_refused(preset):
    model = build_model(preset)
    cache = {}
    with pytest.raises(ValueError, match="block_size"):
        model(make_ids(1, 9), cache)
    model(make_ids(1, 3), cache)
    with pytest.raises(ValueError, match="takes 1 token"):
        model(make_ids(1, 2), cache)


def test_a_cache_past_the_learned_positions_is_refused():
    model = build_model("textbook")
    cache = {}
    model(make_ids(1, 8), cache)
    with pytest.raises(ValueError, match="block_size"):
        model(make_ids(1, 1), cache)


# ==== Sampling ========================================================================================================
def compute_cached_logits(model, ids):
    """Pass three tokens at once, and then one at a time."""
    cache = {}
    return torch.cat([model(chunk, cache) for chunk in [ids[:, :3], *ids[:, 3:].split(1, 1)]], 1)


def join_rows(outputs, row_count):
    outputs = list(outputs)
    return ["".join(output.get(row) or "" for output in outputs) for row in range(row_count)]


@both_presets
@both_kernels
def test_the_cache_equals_recomputation_inside_the_context(preset, dtype):
    model = randomize_weights(build_model(preset)).to(dtype)
    assert_close(compute_cached_logits(model, make_ids(2, 8)), model(make_ids(2, 8)))


def test_far_past_the_context_the_cache_is_a_sliding_window():
    model = randomize_weights(build_model())
    ids = make_ids(1, 200)
    assert_close(compute_cached_logits(model, ids)[0], compute_reference_logits(model, ids[0].tolist()), 1e-3)


@pytest.mark.parametrize("preset, count", [("textbook", 40), ("fast", 6)])
def test_greedy_sampling_equals_cropping_and_recomputing(preset, count):
    model = randomize_weights(build_model(preset))
    ids = TOKENIZER.encode("Rom").tolist()
    for _ in range(count):
        ids.append(model(torch.tensor([ids[-8:]]))[0, -1].argmax().item())
    assert gpt.generate(model, TOKENIZER, ["Rom"], gpt.Sampling(count, temperature=0)) == [TOKENIZER.decode(ids[3:])]


@both_presets
def test_a_prompt_gets_the_same_text_in_a_batch_as_alone(preset):
    model = randomize_weights(build_model(preset))
    prompts = ["Romeo", "", "O", ENGLISH[:50], "Two house", "O"]
    samplings = [gpt.Sampling([9, 30, 0, 16, 2, 23][i], 1 + i, 9 * i, 1 - i / 20, seed=i) for i in range(6)]
    texts = join_rows(gpt.stream(model, TOKENIZER, prompts, samplings), 6)
    for text, prompt, sampling in zip(texts, prompts, samplings, strict=True):
        assert [text] == gpt.generate(model, TOKENIZER, [prompt], sampling)
        assert len(text) == sampling.max_new_tokens


def test_finished_rows_leave_the_batch():
    model = build_model()
    batch_sizes = []
    model.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    list(gpt.stream(model, TOKENIZER, ["O"] * 4, [gpt.Sampling(count) for count in (1, 5, 1, 2)]))
    assert batch_sizes == [4, 2, 1, 1, 1]


def test_the_cache_grows_with_the_text_and_stops_at_the_context():
    model = build_model(block_size=20)
    cache = {}
    slot_counts = set()
    for _ in range(50):
        model(make_ids(1, 1), cache)
        slot_counts.add(cache[model.blocks[0].attention].size(3))
    assert slot_counts == {1, 2, 4, 8, 16, 20}


def test_a_row_ends_and_leaves_the_batch_once_it_has_generated_its_stop_string():
    model = randomize_weights(build_model())
    sampling = gpt.Sampling(30, temperature=9, seed=1)
    [text] = gpt.generate(model, TOKENIZER, ["Rom"], sampling)
    stops = [text[4:7], "om" + text[:2], ""]  # the prompt's own characters do not count
    batch_sizes = []
    model.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    outputs = gpt.stream(model, TOKENIZER, ["Rom"] * 3, [replace(sampling, stop=stop) for stop in stops])
    assert join_rows(outputs, 3) == [text[:7], text, text]
    assert batch_sizes == [3] * 7 + [2] * 23


@pytest.mark.parametrize(
    "flags, weights",  # computed by hand from the probabilities 0.1, 0.4, 0.2 and 0.3
    [
        (dict(temperature=1), [1, 4, 2, 3]),
        (dict(temperature=0.5), [1, 16, 4, 9]),
        (dict(temperature=1e19), [1, 1, 1, 1]),
        (dict(temperature=0), [0, 1, 0, 0]),
        (dict(temperature=1e-45), [0, 1, 0, 0]),
        (dict(temperature=1, top_k=2), [0, 4, 0, 3]),
        (dict(temperature=1, top_k=0), [1, 4, 2, 3]),
        (dict(temperature=1, top_k=10**19), [1, 4, 2, 3]),
        (dict(temperature=1, top_p=0.75), [0, 4, 2, 3]),
        (dict(temperature=1, top_p=0), [0, 1, 0, 0]),
        (dict(temperature=1, top_k=3, top_p=0.75), [0, 4, 0, 3]),
    ],
)
def test_sampled_frequencies_match_the_probabilities(flags, weights):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()
    rng = random.Random()
    rng.random = ((index + 0.5) / 1000 for index in range(1000)).__next__  # evenly spaced, so the counts are exact
    ids = [gpt.sample_token(logits, gpt.Sampling(**flags), rng) for _ in range(1000)]
    for index, weight in enumerate(weights):
        assert ids.count(index) == pytest.approx(1000 * weight / sum(weights), abs=1 if weight else 0)


def test_each_token_gets_a_new_random_number():
    model = build_model(text="ab")
    model.forward = lambda ids, cache: torch.tensor([[[0.25, 0.75]]]).log()
    [text] = gpt.generate(model, gpt.Tokenizer("ab"), [""], gpt.Sampling(2000, temperature=1, seed=1))
    assert text.count("a") == pytest.approx(500, abs=60)


def test_sampling_uses_no_dropout_and_changes_no_global_state():
    model = randomize_weights(build_model(dropout=0.5))
    sampling = gpt.Sampling(40, seed=3)
    expected = gpt.generate(model, TOKENIZER, ["O"], sampling)
    torch_state = torch.get_rng_state()
    python_state = random.getstate()
    assert gpt.generate(model.train(), TOKENIZER, ["O"], sampling) == expected and model.training
    assert torch.equal(torch.get_rng_state(), torch_state) and random.getstate() == python_state


def test_without_a_seed_the_text_differs_each_time(checkpoint):
    assert generate_text(checkpoint, "O", temperature=5) != generate_text(checkpoint, "O", temperature=5)


def test_a_long_prompt_is_cropped_to_the_context(checkpoint):
    assert generate_text(checkpoint, ENGLISH, seed=1) == generate_text(checkpoint, ENGLISH[-8:], seed=1)


def test_a_string_is_not_taken_for_a_list_of_prompts():
    with pytest.raises(ValueError, match="must be a list"):
        gpt.generate(build_model(), TOKENIZER, "Romeo", gpt.Sampling())
    with pytest.raises(ValueError, match="one per setting"):
        next(gpt.stream(build_model(), TOKENIZER, ["O", "O"], [gpt.Sampling()]))


def test_a_model_with_nan_logits_raises():
    model = build_model()
    model.tokens.weight.data[5] = math.nan
    with pytest.raises(FloatingPointError):
        gpt.generate(model, TOKENIZER, [""], gpt.Sampling())


@pytest.mark.parametrize(
    "flag",
    ["--temperature=-1", "--temperature=nan", "--temperature=inf", "--top-k=-1", "--top-p=1.5", "--max-new-tokens=-1"]
    + ["--num-samples=0", "--num-samples=100000"],
)
def test_a_bad_sampling_setting_is_refused_by_name(checkpoint, flag):
    error, stdout, _ = run_main(run_gpt, "sample", "--checkpoint", checkpoint, flag)
    assert get_parameter_name(flag) in error and stdout == ""


# ==== Checkpoints =====================================================================================================
@both_presets
def test_a_checkpoint_round_trips(preset):
    model = randomize_weights(build_model(preset))
    gpt.save("model.pt", model, TOKENIZER)
    loaded, tokenizer = gpt.load("model.pt")
    assert torch.equal(loaded(make_ids(2, 8)), model(make_ids(2, 8))) and not loaded.training
    assert tokenizer.vocabulary == TOKENIZER.vocabulary


def test_a_compiled_model_with_numpy_settings_saves_a_checkpoint_that_loads():
    model = build_model(lr=np.float64(0.5), steps=np.int64(3), seed=np.int64(2), out=Path("out"))
    gpt.save("model.pt", torch.compile(model), TOKENIZER)
    assert_close(load_weights("model.pt"), model.state_dict(), 0)
    assert gpt.load("model.pt")[0].config.lr == 0.5


def compute_fixture_logits(path):
    model, tokenizer = gpt.load(path)
    return model(tokenizer.encode("abca")[None])[0, -1]


def test_a_best_checkpoint_of_format_1_still_gives_its_logits():
    assert_close(compute_fixture_logits(ROOT / "docs" / "format-1.pt"), torch.tensor([-1.26281, 0.72537, 0.00137]))


@pytest.mark.parametrize(
    "name, saved_logits, final_logits",  # from the release that wrote them, at step 3 and uninterrupted at step 6
    [
        ("format-1-fast", [0.57495, 0.70032, 0.1705, 0.07924], [0.69823, 0.88691, 0.09892, 0.10391]),
        ("format-1-textbook", [-0.34021, 0.52188, -0.09947, -0.22566], [-0.16257, 0.67939, -0.2272, -0.45656]),
        ("format-2", [1.08866, -0.04499, 0.24951, -0.27403], [0.84058, 0.35742, 0.10804, -0.35001]),
    ],
)
def test_a_released_last_checkpoint_still_gives_its_logits_and_resumes(name, saved_logits, final_logits):
    Path("out").mkdir()
    Path("input.txt").write_text("abcabd" * 20)
    shutil.copy(ROOT / "docs" / f"{name}-last.pt", "out/last.pt")
    assert_close(compute_fixture_logits("out/last.pt"), torch.tensor(saved_logits))
    assert not run_resume("--data=input.txt")
    assert_close(compute_fixture_logits("out/last.pt"), torch.tensor(final_logits))
    assert [entry["step"] for entry in read_log()] == [3, 6]


def test_a_released_checkpoint_still_gives_its_seeded_text():
    text = generate_text(ROOT / "docs/format-2-last.pt", "ab", temperature=1.5, top_k=3, top_p=0.9, seed=5)
    assert text.startswith("cbcacbdabbbbdacbccdcaabbdaabbb")


def test_a_released_subword_checkpoint_still_gives_its_ids_logits_and_seeded_text():
    path = ROOT / "docs" / "format-2-subwords.pt"
    model, tokenizer = vars(bpe.load(path)).values()
    assert tokenizer.encode("abca किताब का।\n").tolist() == [13, 12, 10, 7, 9, 8, 12, 15]
    assert_close(model(tokenizer.encode("abca")[None])[0, -1, :4], torch.tensor([0.3182, 0.27077, 0.32298, 0.30501]))
    stdout = run_main(bpe.main, "sample", "--checkpoint", path, "--prompt=abca a", "--max-new-tokens=12", "--seed=5")[1]
    assert stdout == "abca abdaब कaबabcaabca। कbा।\n\n"


def test_a_shared_checkpoint_names_no_directory(tmp_path):
    run_train("--data", tmp_path / "input.txt", "--out", tmp_path / "out")
    assert tmp_path.name.encode() not in Path("out/best.pt").read_bytes()


def test_no_flipped_bit_loads_wrong_weights():
    original = ROOT / "docs" / "format-1.pt"
    content = original.read_bytes()
    expected = load_weights(original)
    refused_count = 0
    directory_bit = 8 * (content.rindex(b"PK\1\2", 0, content.rindex(b"data/0")) + 38) + 4
    for bit in [directory_bit, *random.Random(0).sample(range(8 * len(content)), 300)]:
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        Path("model.pt").write_bytes(damaged)
        try:
            assert_close(load_weights("model.pt"), expected, 0)  # a bit in the padding is harmless
        except ValueError as error:
            refused_count += "cannot read model.pt" in str(error)
    assert refused_count > 100


class UnsafePickle:
    """Creates a directory when it is unpickled."""

    def __reduce__(self):
        return os.mkdir, ("code-ran",)


@pytest.mark.parametrize("fault", ["truncated", "flipped", "text", "foreign", "code", "oversized", "newer"])
def test_a_bad_checkpoint_gets_one_line_that_names_it(checkpoint, fault):
    content = checkpoint.read_bytes()
    saved = torch.load(checkpoint)
    offset = content.index(saved["weights"]["tokens.weight"].numpy().tobytes())
    flipped = content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
    contents = {"truncated": content[:-50], "flipped": flipped, "text": b"hello"}
    objects = {"foreign": saved["weights"], "code": UnsafePickle(), "newer": saved | {"format": 3}}
    objects["oversized"] = saved | {"config": saved["config"] | {"n_layer": 100_000}}
    if fault in contents:
        Path("bad.pt").write_bytes(contents[fault])
    else:
        torch.save(objects[fault], "bad.pt")
    with patch("gpt.Block", wraps=gpt.Block) as block:
        error = run_main(run_gpt, "sample", "--checkpoint=bad.pt")[0]
    causes = dict(flipped="checksum", foreign="format", code="more than data", oversized="n_layer", newer="newer")
    assert re.fullmatch(f"error: cannot read bad.pt: .*{causes.get(fault, 'not a zip')}.*another checkpoint", error)
    assert not Path("code-ran").exists() and not block.called


@pytest.mark.parametrize(
    "allocate", [lambda *_, **__: torch.empty(2**60, dtype=torch.uint8), lambda *_, **__: bytes(2**60)]
)
def test_running_out_of_memory_while_loading_is_named_as_the_cause(checkpoint, allocate):
    with patch("torch.load", allocate):
        assert "memory" in run_main(run_gpt, "sample", "--checkpoint", checkpoint)[0].lower()


def build_changed_model(**flags):
    model = build_model(**flags)
    model.blocks[0].mlp = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(16, 16, bias=False))
    model.initialize_weights()
    return model


def test_a_model_with_a_changed_layer_resumes_and_load_names_that_layer():
    expected = build_changed_model(out="")
    gpt.train(expected, TOKENIZER, ENGLISH)
    with patch("os.fsync", side_effect=[None, None, OSError]), pytest.raises(OSError):
        gpt.train(build_changed_model(), TOKENIZER, ENGLISH)
    gpt.train(build_changed_model(resume=True), TOKENIZER, ENGLISH)
    assert_close(load_weights(), expected.state_dict(), 0)
    with pytest.raises(ValueError, match=r"(?s)other layers.*blocks.0.mlp.0.weight.*blocks.0.mlp.1.weight"):
        gpt.load("out")


def test_the_guide_shows_how_to_load_a_changed_model():
    page = (ROOT / "docs" / "guide.md").read_text("utf-8").partition("## Change a layer")[2]
    variables = {}
    exec("\n".join(re.findall("```python\n(.*?)```", page, re.S)).replace("steps=100", "steps=2"), variables)
    assert_close(variables["model"].state_dict(), load_weights("out-changed"), 0)


# ==== Training ========================================================================================================
def test_windows_are_slices_of_the_text_and_cover_it_evenly():
    config = build_model().config
    rows = torch.cat([gpt.get_batches(torch.arange(1000), step, config)[0] for step in range(1, 251)])
    assert torch.equal(rows, rows[:, :1] + torch.arange(9)) and rows.max() == 999
    counts = rows.flatten().bincount()[8:-8]
    assert counts.min() >= 15 and counts.max() <= 21  # independent random starts give about 6 to 32


def test_the_target_is_the_next_token():
    def predict_successor(ids):
        return 100.0 * F.one_hot(ids + 1, 20)

    assert gpt.compute_loss(predict_successor, torch.arange(9)[None]) == 0
    assert gpt.compute_loss(predict_successor, torch.arange(0, 18, 2)[None]) == 100


def test_the_last_tenth_is_held_out():
    with patch("gpt.get_batches", wraps=gpt.get_batches) as get_batches:
        model = build_model()
        log = gpt.train(model, TOKENIZER, ENGLISH.replace("\n", "\r\n"))
    assert {TOKENIZER.decode(call.args[0]) for call in get_batches.call_args_list} == {ENGLISH[:5400]}
    assert log[-1]["val_loss"] == pytest.approx(gpt.evaluate(model, TOKENIZER.encode(ENGLISH[5400:])))


def test_each_log_entry_describes_only_the_steps_since_the_last():
    model = randomize_weights(build_model(steps=5, grad_accum=2, lr=0))
    train_ids = TOKENIZER.encode(ENGLISH[:5400])
    batches = [gpt.get_batches(train_ids, step, model.config).flatten(0, 1) for step in range(1, 6)]
    expected = [gpt.compute_loss(model, torch.cat(batches[start : start + 2])).item() for start in (0, 2, 4)]
    with (
        patch("gpt.get_learning_rate", wraps=gpt.get_learning_rate) as get_learning_rate,
        patch("gpt.time", lambda: 4.0 * get_learning_rate.call_count),  # a clock on which each step takes 4 seconds
    ):
        log = gpt.train(model, TOKENIZER, ENGLISH)
    assert [entry["train_loss"] for entry in log] == pytest.approx(expected)
    assert [(entry["seconds"], entry["tokens_per_s"]) for entry in log] == [(8, 32), (16, 32), (20, 32)]


@pytest.mark.parametrize("count, stride", [(21, 1), (2048, 2)])
def test_evaluation_is_the_mean_over_windows_with_dropout_off(count, stride):
    model = randomize_weights(build_model(dropout=0.5))
    ids = make_ids(8 * count + 1)
    rows = torch.stack([ids[8 * index : 8 * index + 9] for index in range(0, count, stride)])
    expected = gpt.compute_loss(model, rows).item()
    assert gpt.compute_loss(model.train(), rows).item() != pytest.approx(expected)
    assert gpt.evaluate(model, ids) == pytest.approx(expected, abs=1e-5) and model.training


def test_evaluation_works_on_less_than_one_window():
    model = randomize_weights(build_model())
    assert gpt.evaluate(model, make_ids(3)) == pytest.approx(gpt.compute_loss(model, make_ids(1, 3)).item())
    with pytest.raises(ValueError, match="2 tokens"):
        gpt.evaluate(model, make_ids(1))


def test_the_learning_rate_rises_and_then_falls_to_zero():
    rates = [gpt.get_learning_rate(step, gpt.Config(steps=1000, lr=1)) for step in range(1, 1001)]
    assert rates[:50] == sorted(rates[:50]) and rates[49:] == sorted(rates[49:], reverse=True)
    assert [rates[index] for index in (0, 49, 500, 999)] == pytest.approx([0.02, 1, 0.5, 0], abs=0.01)


@pytest.mark.parametrize("muon, tolerance", [(False, 1e-5), (True, 2e-3)])  # torch's Muon iterates in bf16
def test_the_optimizer_equals_torchs(muon, tolerance):
    model = randomize_weights(build_model(muon=muon, weight_decay=0.3, eps=0.1))
    reference = copy.deepcopy(model)
    optimizer = gpt.Optimizer(model)
    embedding, *matrices = (parameter for parameter in reference.parameters() if parameter.ndim == 2)
    vectors = [parameter for parameter in reference.parameters() if parameter.ndim == 1]
    groups = [dict(params=[embedding]), dict(params=vectors, weight_decay=0)]
    reference_optimizers = [torch.optim.AdamW(groups, 0.02, betas=(0.9, 0.99), eps=0.1, weight_decay=0.3)]
    if muon:
        reference_optimizers.append(torch.optim.Muon(matrices, 0.02, momentum=0.9, weight_decay=0.3))
    else:
        reference_optimizers[0].add_param_group(dict(params=matrices))
    for step in range(1, 5):
        for parameter, reference_parameter in zip(model.parameters(), reference.parameters(), strict=True):
            parameter.grad = torch.randn_like(parameter)
            reference_parameter.grad = parameter.grad.clone()
        optimizer.step(step, 0.02, model.config)
        for reference_optimizer in reference_optimizers:
            reference_optimizer.step()
    assert_close(model.state_dict(), reference.state_dict(), tolerance)


def test_accumulated_gradients_equal_those_of_one_large_batch():
    results = []
    for flags in (dict(batch_size=12), dict(batch_size=3, grad_accum=4)):
        model = randomize_weights(build_model(**flags, steps=2, lr=0, out=""))
        model.norm.weight.data *= 3  # a gradient large enough to be clipped
        [entry] = gpt.train(model, TOKENIZER, ENGLISH)
        results.append([entry["train_loss"], entry["grad_norm"], *(parameter.grad for parameter in model.parameters())])
    assert_close(*results)
    assert entry["grad_norm"] > 1 and torch.nn.utils.get_total_norm(results[0][2:]) == pytest.approx(1, abs=1e-4)


@both_presets
def test_a_tiny_model_overfits_one_batch(preset):
    model = build_model(preset, n_embd=32, batch_size=2, steps=150, eval_every=150, lr=0.01, weight_decay=0)
    assert gpt.compute_loss(model, make_ids(2, 9)) > 3
    with patch("gpt.get_batches", lambda *_: make_ids(1, 2, 9)):
        gpt.train(model, TOKENIZER, ENGLISH)
    assert gpt.compute_loss(model, make_ids(2, 9)) < 0.05


def test_an_unused_parameter_changes_nothing():
    model = build_model()
    model.unused = torch.nn.Parameter(torch.ones(16))
    expected = build_model(out="")
    gpt.train(model, TOKENIZER, ENGLISH)
    gpt.train(expected, TOKENIZER, ENGLISH)
    assert_close(model.state_dict(), expected.state_dict() | {"unused": torch.ones(16)}, 1e-6)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("precision", ["auto", "fp32", "tf32", "bf16", "fp16"])
def test_each_precision_trains(precision, device):
    assert not run_train("--precision", precision, "--device", device, "--steps=60", "--eval-every=60")
    assert read_log()[-1]["val_loss"] < 3.4 < math.log(V)
    assert ("vram_peak_mb" in read_log()[-1]) == (device == "cuda")
    assert len(generate_text("out/best.pt", "O", max_new_tokens=20)) == 20  # on the CPU


@pytest.mark.parametrize(
    "precision, dtype, matmul_precision",
    [("fp32", torch.float32, "ieee"), ("tf32", torch.float32, "tf32")]
    + [("bf16", torch.bfloat16, "ieee"), ("fp16", torch.float16, "ieee")],
)
@pytest.mark.parametrize("caller_api", ["set_float32_matmul_precision", "fp32_precision"])
def test_each_precision_is_in_effect_during_training_only(precision, dtype, matmul_precision, caller_api, request):
    def get_settings():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision

    request.addfinalizer(partial(torch.set_float32_matmul_precision, "highest"))
    if caller_api == "fp32_precision":
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    else:
        torch.set_float32_matmul_precision("medium")
    before = get_settings()
    model = build_model(precision=precision)
    observed = set()
    model.register_forward_hook(lambda _, __, logits: observed.add((logits.dtype, *get_settings())))
    gpt.train(model, TOKENIZER, ENGLISH)
    assert observed == {(dtype, matmul_precision, matmul_precision)}
    assert get_settings() == before and not model.training
    assert caller_api == "fp32_precision" or torch.get_float32_matmul_precision() == "medium"


@pytest.mark.parametrize(
    "device, native, expected",
    [("cpu", True, "bf16"), ("cpu", False, "fp32"), ("cuda", True, "bf16"), ("cuda", False, "fp16")]
    + [("mps", True, "fp32")],
)
@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_auto_precision_takes_what_the_hardware_does_natively(device, native, expected, capsys):
    with (
        patch("torch.cpu.get_capabilities", lambda: {"avx512_bf16": native}),
        patch("torch.cuda.is_bf16_supported", lambda including_emulation=True: native or including_emulation),
    ):
        gpt.set_up_precision("auto", torch.device(device))
    assert capsys.readouterr().err == f"training on {device} in {expected}\n"


@pytest.mark.parametrize(
    "name, gpu_count, local_rank, expected",
    [("auto", 0, "0", "cpu"), ("auto", 2, "0", "cuda:0"), ("cuda:1", 2, "0", "cuda:1"), ("cuda", 2, "1", "cuda:1")]
    + [("cpu", 2, "1", "cpu")],
)
def test_the_device_follows_the_flag_and_torchrun(name, gpu_count, local_rank, expected, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    with patch("gpt.can_compute_on", ["cpu", "cuda", "cuda:0", "cuda:1"][: 1 + 2 * gpu_count].__contains__):
        assert gpt.get_device(name) == torch.device(expected)


@contextlib.contextmanager
def mock_unusable_gpu(message):
    """torch counts this GPU, but its first kernel fails."""

    def create_ones(*shape, device):
        if device != "cpu":
            raise RuntimeError(message)
        return torch.full(shape, 1)

    with patch("torch.cuda.device_count", return_value=1), patch("torch.ones", create_ones):
        yield


@pytest.mark.parametrize("message", ["The NVIDIA driver on your system is too old", "no kernel image is available"])
def test_a_gpu_whose_driver_or_card_is_too_old_is_not_chosen(message):
    with mock_unusable_gpu(message):
        assert gpt.get_device("auto") == CPU
        assert "CUDA build of torch" in run_train("--device=cuda")


def test_a_step_seeds_only_its_own_device():
    model = build_model()
    with patch("torch.manual_seed", side_effect=AssertionError), patch("torch.cuda.manual_seed") as seed_gpu:
        gpt.train(model, TOKENIZER, ENGLISH)
        gpt.seed_device(torch.device("cuda"), 5)
    seed_gpu.assert_called_once_with(5)


def test_compile_runs_each_step_through_the_compiled_model():
    backend_calls = []

    def compile_graph(graph, _):
        return lambda *inputs: backend_calls.append(1) or graph(*inputs)

    with patch("torch.compile", partial(torch.compile, backend=compile_graph, fullgraph=True)):
        assert not run_train("--compile", "--dropout=0")
    assert not run_train("--out=eager", "--dropout=0")
    assert len(backend_calls) == TINY["steps"]
    assert_close(load_weights(), load_weights("eager/last.pt"))


def test_an_fp16_overflow_skips_the_whole_step_and_is_no_error():
    model = build_model(precision="fp16", steps=1)
    before = copy.deepcopy(model.state_dict())
    with patch("torch.amp.GradScaler", partial(torch.amp.GradScaler, init_scale=2.0**40)):
        log = gpt.train(model, TOKENIZER, ENGLISH)
    assert_close(model.state_dict(), before, 0)
    assert torch.load("out/last.pt")["scaler"]["scale"] == 2.0**39 and log[0]["grad_norm"] == -1


def test_with_an_empty_out_training_stays_in_memory(checkpoint, capsys):
    before = snapshot_files()
    model, tokenizer = gpt.load(checkpoint)
    log = gpt.train(model, tokenizer, ENGLISH)
    assert log[-1]["val_loss"] < gpt.evaluate(gpt.load(checkpoint)[0], tokenizer.encode(ENGLISH[5400:]))
    assert snapshot_files() == before and "saved" not in capsys.readouterr().err
    assert "--out" in run_train("--out=")  # on the command line, the run would be lost


# ==== The CUDA graph ==================================================================================================
class OperationRecorder(TorchDispatchMode):
    """A CUDA graph for the CPU: it records operations and their tensors, and replays them without running Python."""

    def __init__(self):
        super().__init__()
        self.operations = []
        self.replay_count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        outputs = operation(*args, **kwargs or {})
        self.operations.append((operation, args, kwargs or {}, outputs))
        return outputs

    @torch.no_grad()
    def replay(self):
        self.replay_count += 1
        for operation, args, kwargs, outputs in self.operations:
            results = operation(*args, **kwargs)
            pairs = zip(outputs, results, strict=True) if isinstance(outputs, tuple | list) else [(outputs, results)]
            for output, result in pairs:
                if isinstance(output, torch.Tensor) and output.data_ptr() != result.data_ptr():
                    output.data.copy_(result)


@contextlib.contextmanager
def mock_cuda(capture=lambda graph, stream: graph):
    """Make `train` take its CUDA path on the CPU. Yield the recorder that stands for its graph."""
    graph = OperationRecorder()
    cuda = MagicMock(CUDAGraph=lambda: graph, graph=capture, memory_allocated=int, max_memory_allocated=int)
    with patch("gpt.cuda", cuda), patch.object(torch.Tensor, "is_cuda", True):
        yield graph


def find_host_reads(model):
    """Return the captured operations that would make Python wait for a value from the GPU."""
    with mock_cuda() as graph, pytest.raises(InterruptedError):
        graph.replay = MagicMock(side_effect=InterruptedError)
        gpt.train(model, TOKENIZER, ENGLISH)
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return {str(operation) for operation, *_ in graph.operations if tags & set(operation.tags)}


@both_presets
def test_the_captured_function_reads_no_value_on_the_host(preset):
    assert find_host_reads(build_model(preset, dropout=0.2, grad_accum=2)) == set()


def test_a_mixture_of_experts_reads_values_on_the_host_and_so_turns_the_graph_off():
    model = build_model()
    moe.add_experts(model, 4, 2)
    assert not model.config.cuda_graph
    model.config = replace(model.config, cuda_graph=True)
    assert "aten.nonzero.default" in find_host_reads(model)


def get_losses(log):
    return [[entry["train_loss"], entry["val_loss"], entry["grad_norm"]] for entry in log]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_replaying_the_recorded_operations_equals_eager_training_also_after_resuming(precision):
    """A replay reads and writes the recorded tensors, so this fails if train ever replaces one of them."""
    flags = dict(precision=precision, dropout=0.2, grad_accum=2, steps=6)
    expected = build_model(**flags, out="")
    expected_log = gpt.train(expected, TOKENIZER, ENGLISH)
    with mock_cuda(), patch("os.fsync", side_effect=[None, None, OSError]), pytest.raises(OSError):
        gpt.train(build_model(**flags), TOKENIZER, ENGLISH)
    with mock_cuda() as graph:
        log = gpt.train(build_model(**flags, resume=True), TOKENIZER, ENGLISH)
    assert graph.replay_count == 4 and get_losses(log) == get_losses(expected_log)
    assert_close(load_weights(), expected.state_dict(), 0)


def test_a_failed_capture_says_so_in_one_line_and_training_continues_eagerly(capsys):
    @contextlib.contextmanager
    def fail_capture(graph, stream):
        yield
        raise RuntimeError("operation not permitted\nwhen stream is capturing")

    with mock_cuda(fail_capture):
        log = gpt.train(build_model(), TOKENIZER, ENGLISH)
    assert re.search("\nno CUDA graph: .*not permitted.*capturing.*\nstep 2", capsys.readouterr().err)
    assert get_losses(log) == get_losses(gpt.train(build_model(out=""), TOKENIZER, ENGLISH))


@needs_cuda
@pytest.mark.parametrize(
    "flags",
    ["--precision=fp32", "--precision=tf32", "--precision=bf16", "--precision=fp16 --grad-accum=2", "--compile"],
)
def test_graph_eager_and_resumed_runs_end_on_the_same_weights(flags):
    flags = ["--device=cuda", "--dropout=0.2", "--steps=12", "--eval-every=4", *flags.split()]
    with patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay) as replay:
        assert not run_train(*flags, "--out=graph")
        assert not run_train(*flags, "--out=eager", "--no-cuda-graph")
    assert replay.call_count == 12
    with patch("os.fsync", side_effect=[None, None, OSError("No space left")]):
        assert run_train(*flags)
    assert not run_resume()
    assert_close(load_weights("graph/last.pt"), load_weights("eager/last.pt"), 1e-5)
    assert_close(load_weights(), load_weights("eager/last.pt"), 1e-5)


@needs_cuda
def test_a_model_that_cannot_be_captured_trains_eagerly_on_cuda(capsys):
    results = []
    for cuda_graph in (True, False):
        model = build_model(device="cuda", dropout=0.2, cuda_graph=cuda_graph, overwrite=True)
        model.norm.register_forward_hook(lambda _, __, output: output * bool(output.any()))  # a read on the host
        gpt.train(model, TOKENIZER, ENGLISH)
        results.append(model.state_dict())
    assert capsys.readouterr().err.count("no CUDA graph") == 1
    assert_close(*results, 1e-5)


# ==== No run is lost ==================================================================================================
def test_a_run_of_three_steps_writes_its_files_even_in_a_chinese_directory():
    assert not run_train("--steps=3", "--eval-every=100", "--out=模型/诗")
    assert set(os.listdir("模型/诗")) - {".lock0"} == {"best.pt", "last.pt", "log.jsonl"}
    columns = {"step", "train_loss", "val_loss", "grad_norm", "tokens_per_s", "seconds"}
    assert [set(entry) for entry in read_log("模型/诗")] == [columns]


def test_a_directory_that_cannot_be_written_fails_before_the_first_step():
    with patch("gpt.compute_loss", side_effect=AssertionError):
        assert "input.txt" in run_train("--out=input.txt/run")
        with patch("os.open", side_effect=PermissionError(13, "read-only")):
            assert "read-only" in run_train()


def test_a_new_run_replaces_an_old_one_only_with_overwrite():
    run_train()
    before = snapshot_files()
    for flags in ([], ["--resume", "--overwrite"]):
        assert re.search("--resume.*--overwrite.*--out", run_train(*flags)) and snapshot_files() == before
    with pytest.raises(FileExistsError, match="resume=True or overwrite=True"):
        gpt.train(build_model(), TOKENIZER, ENGLISH)
    assert not run_train("--overwrite", "--steps=1") and len(read_log()) == 1
    assert_close(load_weights("out/best.pt"), load_weights(), 0)


@pytest.mark.parametrize("first_flags", [[], ["--resume"]], ids=["new", "resumed"])
def test_a_second_run_in_one_directory_is_refused_until_the_first_is_killed(first_flags):
    if first_flags:
        run_train()
    command = [sys.executable, ROOT / "gpt.py", "train", *TINY_FLAGS, "--steps=1000000", "--eval-every=1000000"]
    with subprocess.Popen([*command, *first_flags], stderr=subprocess.PIPE) as process:
        try:
            assert any(b"epochs" in line for line in process.stderr)
            before = snapshot_files()
            for flags in (first_flags, ["--overwrite"]):
                assert "another run" in run_train(*flags) and snapshot_files() == before
        finally:
            process.kill()
    assert not run_train(*first_flags, "--steps=6")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("failing_write", range(1, 6))  # after the first last.pt: best.pt, log.jsonl, and all again
def test_a_full_disk_at_any_write_loses_nothing(failing_write, precision):
    flags = ["--dropout=0.2", "--grad-accum=2", "--precision", precision]
    run_train("--out=expected", *flags)
    write_counts = iter(range(99))

    def fail_once(write, path, *arguments):
        if next(write_counts) != failing_write:
            return write(path, *arguments)
        with patch("os.fsync", side_effect=OSError("No space left")):
            write(path, arguments[0][:5])
        raise OSError("No space left")

    with (
        patch("gpt.write_atomically", partial(fail_once, gpt.write_atomically)),
        patch.object(Path, "write_text", partial(fail_once, Path.write_text)),
    ):
        assert "No space left" in run_train(*flags)
    assert not run_resume()
    for name in ("last.pt", "best.pt"):
        assert_close(load_weights(f"out/{name}"), load_weights(f"expected/{name}"), 0)
    assert torch.load("out/last.pt")["scaler"] == torch.load("expected/last.pt")["scaler"]
    assert [entry["step"] for entry in read_log()] == [2, 4]


def test_a_reader_that_holds_the_log_open_sees_it_grow():
    run_train()
    with open("out/log.jsonl") as reader:  # on Windows, a rename onto this file would raise PermissionError
        assert not run_resume("--steps=6")
        assert len(reader.readlines()) == 3


@needs_posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_killed_run_resumes_bit_for_bit(name):
    flags = ["--dropout=0.2", "--steps=30", "--eval-every=1", "--precision=fp32"]
    command = [sys.executable, ROOT / "gpt.py", "train", *TINY_FLAGS, *flags]
    enable_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=enable_sigint) as process:
        wait_until(Path("out/last.pt").exists)
        process.send_signal(getattr(signal, name))
        stderr = process.communicate()[1].decode()
    assert process.returncode and "Traceback" not in stderr
    assert not run_resume() and not run_train("--out=expected", *flags)
    assert_close(load_weights(), load_weights("expected/last.pt"), 0)
    assert [entry["val_loss"] for entry in read_log()] == [entry["val_loss"] for entry in read_log("expected")]


@pytest.mark.parametrize("completed_steps, is_saved", [(1, False), (3, True)])
def test_an_interrupted_run_mentions_resume_only_if_it_has_saved(completed_steps, is_saved):
    run_train("--seed=1")
    with patch("gpt.get_learning_rate", side_effect=[0.01] * completed_steps + [KeyboardInterrupt]):
        error, _, stderr = run_main(run_gpt, "train", *TINY_FLAGS, "--overwrite", "--seed=2")
    assert ("--resume" in stderr + error) == is_saved == (gpt.load("out/last.pt")[0].config.seed == 2)


def test_an_interrupted_sample_does_not_mention_resume(checkpoint):
    with patch("gpt.sample_token", side_effect=KeyboardInterrupt):
        assert run_main(run_gpt, "sample", "--checkpoint", checkpoint) == ("\nStopped.", "", "")


def test_resuming_remembers_the_best_loss():
    with patch("gpt.evaluate", side_effect=[2.0, 2.5]):
        run_train()
    best = load_weights("out/best.pt")
    assert not torch.equal(best["tokens.weight"], load_weights()["tokens.weight"])
    with patch("gpt.evaluate", return_value=2.2):
        assert not run_resume("--steps=6")
    assert_close(load_weights("out/best.pt"), best, 0)
    assert [entry["step"] for entry in read_log()] == [2, 4, 6]


def test_a_last_tenth_in_another_script_neither_selects_an_early_model_nor_stops_the_run():
    cyrillic = ENGLISH.translate({code: code + 0x3CF for code in range(33, 123)}).replace(" ", "_").replace("\n", "_")
    Path("input.txt").write_text(cyrillic[:5400] + ENGLISH[:600], "utf-8")
    flags = ["--preset=textbook", "--lr=0.05", "--steps=300", "--eval-every=60"]
    stderr = run_main(run_gpt, "train", *TINY_FLAGS, *flags)[2]
    val_losses = [entry["val_loss"] for entry in read_log()]
    assert val_losses[-1] > val_losses[0] > 4
    assert_close(load_weights("out/best.pt"), load_weights(), 0)
    assert "last tenth is unlike the rest" in stderr and f"Kept val_loss {val_losses[-1]:.4f}" in stderr


def test_best_is_the_model_whose_loss_is_printed_even_near_the_loss_of_guessing():
    characters = make_text(300, 300)
    text = "".join(random.Random(0).choices(characters, [rank**-0.6 for rank in range(1, 301)], k=1500))
    Path("input.txt").write_text(text, "utf-8")
    flags = ["--n-embd=64", "--steps=100", "--eval-every=10", "--weight-decay=0", "--precision=fp32"]
    stderr = run_main(run_gpt, "train", *TINY_FLAGS, *flags)[2]
    val_losses = [entry["val_loss"] for entry in read_log()]
    assert val_losses[-1] > min(val_losses) + 0.1 > 0.9 * math.log(300)
    model, tokenizer = gpt.load("out")
    assert gpt.evaluate(model, tokenizer.encode(text[1350:])) == pytest.approx(min(val_losses))
    assert f"Best val_loss {min(val_losses):.4f}" in stderr and "unlike" not in stderr


@pytest.mark.parametrize("flags", [["--lr=1000", "--steps=8"], ["--steps=8000"]], ids=["diverged", "interrupted"])
def test_new_flags_are_saved_only_with_a_good_evaluation(flags):
    run_train()
    before = Path("out/last.pt").read_bytes()
    with patch("gpt.get_learning_rate", side_effect=[1000, 1000] if len(flags) == 2 else KeyboardInterrupt):
        assert re.search("diverged|Stopped", run_resume(*flags))
    assert Path("out/last.pt").read_bytes() == before
    assert not run_resume() and read_log()[-1]["step"] == 4


@needs_posix
@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_trains_and_says_so(code):
    with patch("fcntl.flock", side_effect=OSError(code, os.strerror(code))):
        error, _, stderr = run_main(run_gpt, "train", *TINY_FLAGS)
    assert not error and "no lock" in stderr and len(read_log()) == 2


def test_resuming_needs_no_flag_but_out_from_any_directory(monkeypatch):
    run_train()
    Path("out").rename("moved")
    monkeypatch.chdir("moved")
    assert not run_resume("--out=.", "--steps=5") and read_log(".")[-1]["step"] == 5


@pytest.mark.parametrize(
    "flag",
    ["--precision=fp16", "--batch-size=2", "--grad-accum=2", "--lr=0.1", "--weight-decay=3", "--dropout=0.3"]
    + ["--eps=0.1", "--seed=9"],
)
def test_with_resume_a_training_flag_changes_the_weights_and_is_remembered(flag):
    run_train("--precision=fp32")
    shutil.copytree("out", "unchanged")
    assert not run_resume("--steps=6", flag) and not run_resume("--steps=6", "--out=unchanged")
    assert not torch.equal(load_weights()["tokens.weight"], load_weights("unchanged/last.pt")["tokens.weight"])
    assert not run_resume("--steps=7")
    name, value = flag.removeprefix("--").replace("-", "_").split("=")
    assert str(getattr(gpt.load("out/last.pt")[0].config, name)).removesuffix(".0") == value


def test_with_resume_the_text_may_move_but_the_model_cannot_change():
    run_train()
    Path("input.txt").unlink()
    Path("moved.txt").write_text(ENGLISH, "utf-16")
    assert not run_resume("--data=moved.txt", "--encoding=utf-16", "--device=auto", "--steps=6", "--eval-every=1")
    assert [entry["step"] for entry in read_log()] == [2, 4, 5, 6]
    before = snapshot_files()
    flags = ["--preset=large", "--n-layer=3", "--n-head=4", "--n-embd=32", "--block-size=4", "--steps=2"]
    for flag in flags + ["--no-rotary", "--no-qk-norm", "--no-token-shift", "--no-relu", "--no-muon"]:
        assert get_parameter_name(flag) in run_resume(flag) and snapshot_files() == before


def test_resuming_is_refused_with_nothing_saved_or_after_the_text_changed():
    assert "no checkpoint" in run_resume()
    run_train()
    for changed in (ENGLISH[::-1], ENGLISH + "é"):
        Path("input.txt").write_text(changed, "utf-8")
        assert re.search("text changed.*finetune.py", run_resume())
    shutil.copy("out/best.pt", "out/last.pt")
    assert "last.pt: ValueError('it has no log" in run_resume()


@pytest.mark.parametrize("lr", [1e9, 30])
def test_a_diverging_run_stops_and_keeps_its_good_checkpoints(lr):
    run_train()
    expected = load_weights()
    assert re.search("diverged.*lower lr", run_resume("--steps=100", "--lr", lr))
    assert_close(load_weights(), expected, 0)
    assert not run_resume("--steps=8", "--lr=0.01")


def test_a_high_validation_loss_alone_is_not_divergence():
    with patch("gpt.evaluate", lambda _, ids: 50.0 if len(ids) == 600 else 2.0):
        assert not run_train()
    assert read_log()[-1]["val_loss"] == 50


def test_running_out_of_memory_says_what_to_lower_and_no_other_error_does():
    with patch("gpt.compute_loss", side_effect=torch.OutOfMemoryError("CUDA out of memory")):
        assert re.search("--batch-size.*--no-cuda-graph", run_train())
    with patch("gpt.compute_loss", side_effect=RuntimeError("allocator assert")), pytest.raises(RuntimeError):
        run_train()


def test_two_processes_match_one_that_accumulates_and_make_one_all_reduce_a_step():
    Path("profiled.py").write_text(
        "import torch, gpt\n"
        "with torch.profiler.profile() as profile:\n"
        "    gpt.run_command(gpt.build_parser()[0])\n"
        "gpt.print_status(f'all-reduces: {sum(e.name == 'gloo:all_reduce' for e in profile.events())}')\n"
    )
    flags = [*TINY_FLAGS, "--precision=fp32", "--dropout=0"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={find_free_port()}")
    result = run_python(*torchrun, "profiled.py", "train", *flags, "--grad-accum=2", env=get_environment())
    assert result.returncode == 0 and result.stderr.count("Best val_loss") == 1
    assert f"all-reduces: {TINY['steps']}\n" in result.stderr
    run_train(*flags, "--grad-accum=4", "--out=expected")
    assert_close(load_weights(), load_weights("expected/last.pt"))


def test_each_process_and_step_has_its_own_dropout_masks(monkeypatch):
    losses = []
    for rank in (0, 0, 1):
        monkeypatch.setattr(gpt, "RANK", rank)
        model = randomize_weights(build_model(dropout=0.5, lr=0, steps=2, eval_every=1, out=""))
        with patch("gpt.get_batches", lambda *_: make_ids(1, 8, 9)):
            losses.append([entry["train_loss"] for entry in gpt.train(model, TOKENIZER, ENGLISH)])
    assert losses[0] == losses[1] and len({*losses[0], *losses[2]}) == 4


# ==== Command line ====================================================================================================
def test_both_commands_run_from_a_lone_copy_under_any_locale():
    shutil.copy(ROOT / "gpt.py", ".")
    Path("input.txt").write_text(CHINESE.replace("\n", "\x1b"), "utf-8")  # and with no newline
    environment = os.environ | dict(PYTHONIOENCODING="cp1252", LC_ALL="C")
    trained = run_python("gpt.py", "train", *TINY_FLAGS, env=environment)
    assert trained.returncode == 0 and trained.stdout == ""
    assert re.search("steps=4.*parameters.*grad_norm.*Best.*sample --checkpoint out", trained.stderr, re.S)
    assert trained.stderr.replace("\n", "").isprintable() and " s left" not in trained.stderr
    sampled = run_python("gpt.py", "sample", "--seed=1", "--device=cpu", env=environment)
    assert (sampled.stdout, sampled.stderr) == (generate_text("out/best.pt", "", seed=1) + "\n", "")


def test_a_run_starts_by_describing_its_text():
    stderr = run_main(run_gpt, "train", *TINY_FLAGS, "--steps=27", "--batch-size=50", "--precision=fp32")[2]
    assert stderr.startswith(f"training on cpu in fp32\n6,000 characters, from {ENGLISH[:40]!r}; vocabulary {V}\n")
    assert " 2.00 epochs" in stderr and "would read it all" not in stderr


def test_a_run_that_reads_part_of_its_text_says_how_to_read_it_all():
    stderr = run_main(run_gpt, "train", *TINY_FLAGS, "--batch-size=5")[2]
    assert "This reads 3.0% of the text. --steps 135 would read it all." in stderr


def test_help_describes_the_subcommands_and_gives_defaults():
    assert re.search(r"train +train a model.*sample +continue a prompt", run_main(run_gpt, "--help")[1], re.S)
    train_help = " ".join(run_main(run_gpt, "train", "--help")[1].split())
    assert "attention heads in a block [2]" in train_help and "or large [fast]" in train_help
    assert re.search(r"\[out/best.pt\].*\[0.8\]", run_main(run_gpt, "sample", "--help")[1], re.S)


@pytest.mark.parametrize("count", [0, 20])
def test_sample_prints_the_prompt_the_continuation_and_a_newline(checkpoint, count):
    flags = ["--checkpoint", checkpoint.parent, "--prompt=Romeo", "--seed=2", "--max-new-tokens", count]
    text = generate_text(checkpoint, "Romeo", seed=2, max_new_tokens=count)
    assert run_main(run_gpt, "sample", "--device=cpu", *flags) == (None, f"Romeo{text}\n", "")


def test_sample_reads_backslash_n_in_stop_as_a_newline(checkpoint):
    text = generate_text(checkpoint, "", seed=1, temperature=99, top_k=0)
    flags = ["--checkpoint", checkpoint, "--seed=1", "--temperature=99", "--top-k=0", r"--stop=\n"]
    assert run_main(run_gpt, "sample", *flags)[1] == text[: text.index("\n")] + "\n\n"


@pytest.mark.parametrize("seed", [0, -1])
def test_several_samples_differ_repeat_with_a_seed_and_share_a_batch(checkpoint, seed):
    flags = ["sample", "--checkpoint", checkpoint, "--prompt=O", "--num-samples=3", "--max-new-tokens=30"]
    flags += ["--temperature=5", f"--seed={seed}"]
    with patch("gpt.get_position_ids", wraps=gpt.get_position_ids) as forward_passes:
        stdout = run_main(run_gpt, *flags)[1]
    samples = stdout.removesuffix("\n").split("\n---\n")
    assert len(set(samples)) == 3 and all(len(sample) == 31 and sample[0] == "O" for sample in samples)
    assert run_main(run_gpt, *flags)[1] == stdout and forward_passes.call_count == 30


def test_control_characters_reach_a_file_but_not_a_terminal():
    text = "\x1b\x07\x9b\n\t　好"
    gpt.save("model.pt", build_model(text=text), gpt.Tokenizer(text))
    flags = ["sample", "--checkpoint=model.pt", "--seed=1", "--num-samples=2"]
    assert set(run_main(run_gpt, *flags)[1]) == set(text + "-")
    assert set(run_main(run_gpt, *flags, terminal=True)[1]) == set("\n\t　好-")


def test_sample_streams_and_exits_quietly_when_its_reader_does(checkpoint):
    command = [sys.executable, ROOT / "gpt.py", "sample", "--checkpoint", checkpoint, "--max-new-tokens=100000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert len(process.stdout.read(10)) == 10
        process.stdout.close()
        assert process.stderr.read() == b""


def test_a_terminal_gets_a_progress_line(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    gpt.train(build_model(), TOKENIZER, ENGLISH)
    assert re.search(r"step 3/4, \d+ s left *\r", capsys.readouterr().err)


def test_the_readmes_python_example_runs_beside_a_lone_copy():
    shutil.copy(ROOT / "gpt.py", ".")
    code = re.search("```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1]
    result = run_python("-c", code)
    assert result.stdout == "Romeo" + generate_text("out-copy", "Romeo", max_new_tokens=200, seed=1) + "\n"
    assert read_log("out-copy")[-1]["train_loss"] < math.log(V) - 1


def test_the_reference_names_every_flag():
    page = (ROOT / "docs" / "reference.md").read_text("utf-8")
    names = [field.name for field in (*fields(gpt.Config), *fields(gpt.Sampling))]
    assert [name for name in names if f"`--{name.replace('_', '-')}" not in page] == []


# ==== In a notebook ===================================================================================================
def run_notebook(*sources):
    """Execute the cells in a real kernel. Return what each printed, and the number of pictures."""
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbclient.execute(notebook, timeout=180)
    texts = ["".join(output.get("text", "") for output in cell.outputs) for cell in notebook.cells]
    return texts, sum("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.outputs)


def test_pasting_gpt_into_a_cell_runs_nothing_and_percent_run_trains_with_progress():
    shutil.copy(ROOT / "gpt.py", ".")
    source = Path("gpt.py").read_text("utf-8")
    outputs, _ = run_notebook(
        source,
        f"text = read_text('input.txt')\ntrain(GPT(configure(text, **{TINY}), {V}), Tokenizer(text), text)",
        f"%run gpt.py train {' '.join(TINY_FLAGS)} --out=second",
        source,
    )
    assert outputs[0] == outputs[3] == "" and "step 3/4" in outputs[1] and "step 3/4" in outputs[2]
    assert_close(load_weights(), load_weights("second/last.pt"), 0)


def test_the_tutorial_is_stored_without_outputs_and_runs():
    shutil.copy(ROOT / "gpt.py", ".")
    notebook = nbformat.read(ROOT / "examples" / "tutorial.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    outputs, picture_count = run_notebook(*(re.sub(r"STEPS = \d+", "STEPS = 8", cell.source) for cell in cells))
    losses = find_numbers(re.search("val_loss: ReLU.*", outputs[-1])[0])
    assert picture_count == 2 and len(set(losses)) == 2 and max(losses) < math.log(V)
    assert f"(1, 20, {V})" in outputs[2] and not Path("out").exists()


# ==== serve.py ========================================================================================================
END_OF_TEXT = "<|endoftext|>"
SUBWORD_TEXT = CORPUS[:60_000] + CHINESE * 4
SUBWORDS = bpe.BPETokenizer(CHINESE * 4 + SUBWORD_TEXT)


@pytest.fixture(scope="session")
def subword_checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("subwords") / "best.pt"
    gpt.save(path, randomize_weights(gpt.GPT(build_model().config, len(SUBWORDS.vocabulary))), SUBWORDS)
    return path


@pytest.fixture(scope="session")
def gpt2_directory(tmp_path_factory):
    """A tiny GPT-2 with random weights, saved by transformers. Its tokens are the 256 bytes, "th" and end-of-text."""
    directory = tmp_path_factory.mktemp("gpt2")
    tokens = [*bytes_to_unicode().values(), "th", END_OF_TEXT]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[("t", "h")]).save_pretrained(directory)
    config = transformers.GPT2Config(vocab_size=258, n_positions=32, n_embd=16, n_layer=2, n_head=2)
    config.bos_token_id = config.eos_token_id = 257
    torch.manual_seed(0)
    randomize_weights(transformers.GPT2LMHeadModel(config)).save_pretrained(directory)
    return directory


def connect_in_process(app, address="127.0.0.1", **options):
    return TestClient(app, base_url="http://127.0.0.1:8000", client=(address, 1234), **options)  # no packet is sent


@pytest.fixture
def client(checkpoint):
    with connect_in_process(serve.create_app(serve.load_source(checkpoint))) as client:
        yield client


@pytest.fixture(params=["characters", "subwords", "gpt2"])
def any_app(request, checkpoint, subword_checkpoint, gpt2_directory):
    """The app that each script's `serve` command passes to uvicorn."""
    commands = {
        "characters": [lambda: serve.run_server(checkpoint, "127.0.0.1", 8000)],
        "subwords": [bpe.main, "serve", "--checkpoint", subword_checkpoint],
        "gpt2": [gpt2.main, "serve", "--model", gpt2_directory],
    }
    with patch("uvicorn.run") as run:
        assert not run_main(*commands[request.param])[0]
    assert run.call_args.kwargs["host"] == "127.0.0.1"
    return run.call_args.args[0]


@contextlib.contextmanager
def start_server(checkpoint, *arguments, **variables):
    port = find_free_port()
    environment = get_environment(GPT_CHECKPOINT=str(checkpoint), **variables)
    with subprocess.Popen([sys.executable, *arguments, f"--port={port}"], cwd=ROOT, env=environment) as process:

        def is_listening():
            with socket.socket() as probe:
                return process.poll() is not None or probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(is_listening)
            with httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client:
                yield client, process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(checkpoint):
    with start_server(checkpoint, "-m", "uvicorn", "serve:app") as (client, _):
        yield client


def test_a_seeded_response_is_the_same_among_fifteen_others_as_from_gpt(server, checkpoint):
    bodies = [dict(prompt=ENGLISH[:i], max_new_tokens=9 * i, temperature=i / 4, top_k=i, seed=i) for i in range(16)]
    with ThreadPoolExecutor(16) as pool:
        responses = pool.map(lambda body: server.post("/generate", json=body).json(), bodies)
    assert list(responses) == [{"text": body["prompt"] + generate_text(checkpoint, **body)} for body in bodies]


def test_a_null_top_k_turns_it_off(client, checkpoint):
    body = dict(prompt="O", temperature=9, seed=1)
    response = client.post("/generate", json=body | dict(top_k=None)).json()
    assert response["text"] == "O" + generate_text(checkpoint, **body, top_k=0, max_new_tokens=100)


@pytest.mark.parametrize(
    "setting", [dict(top_p=0.3), dict(top_k=2), dict(temperature=0.1), dict(seed=2), dict(stop="e")], ids=str
)
def test_each_sampling_setting_of_a_request_takes_effect(client, checkpoint, setting):
    body = dict(prompt="O", max_new_tokens=200, temperature=5.0, seed=1)
    text = client.post("/generate", json=body | setting).json()["text"]
    assert text == "O" + generate_text(checkpoint, **body | setting) != "O" + generate_text(checkpoint, **body)


def test_the_example_in_the_docs_page_works(client):
    properties = client.get("/openapi.json").json()["components"]["schemas"]["GenerateRequest"]["properties"]
    body = {name: schema.get("examples", [schema.get("default")])[0] for name, schema in properties.items()}
    assert len(client.post("/generate", json=body).json()["text"]) == 100


BAD_REQUESTS = [
    ('{"prompt": "O", "temprature": 1}', 422, "temprature"),
    ('{"prompt": "O", "max_new_tokens": 4097}', 422, "4096"),
    ('{"prompt": "O", "temperature": NaN}', 422, "finite"),
    ('{"prompt": "O", "top_p": 1e999}', 422, "top_p"),
    ('{"prompt": "O", "temperature": 1' + "0" * 400 + "}", 422, "temperature"),
    ('{"prompt": "O", "top_k": 1' + "0" * 400 + "}", 422, "top_k"),
    ('{"prompt": "\\ud800"}', 422, "ud800"),
    ('{"prompt": "O", "\\ud800": 1}', 422, "unicode"),
    ('{"prompt": ', 422, "JSON"),
    ("{}", 422, "prompt"),
    (b'{"prompt": "\xff"}', 400, "parsing"),
    ('{"prompt": "' + "O" * 100_000 + '"}', 413, "Too Large"),
]
JSON_HEADER = {"Content-Type": "application/json"}


def test_a_bad_request_gets_a_4xx_in_json_that_names_the_cause(any_app):
    with connect_in_process(any_app) as client:
        for body, status, cause in BAD_REQUESTS:
            response = client.post("/generate", content=body, headers=JSON_HEADER)
            assert response.status_code == status and cause in response.json()["detail"], body[:50]


def test_an_unknown_character_is_named(client):
    response = client.post("/generate", json={"prompt": "你好"})
    assert response.status_code == 422 and "你好" in response.json()["detail"]


def test_the_schema_declares_the_errors_that_are_sent(server):
    schema = server.get("/openapi.json").json()
    assert set(schema["paths"]["/generate"]["post"]["responses"]) == {"200", "default"}
    assert schema["components"]["schemas"]["Error"]["properties"]["detail"]["type"] == "string"
    for content in (b" " * 100_001, iter([b" " * 60_000] * 2)):  # with Content-Length, and chunked
        response = server.post("/generate", content=content, headers=JSON_HEADER)
        assert (response.status_code, response.json()) == (413, {"detail": "Content Too Large"})


def test_json_nested_as_deep_as_a_body_allows_is_refused(server):
    for body, cause in (("[" * 99_000, "JSON"), ('{"prompt": ' + "[" * 49_000 + "]" * 49_000 + "}", "string")):
        response = server.post("/generate", content=body, headers=JSON_HEADER)
        assert response.status_code in (400, 422)  # which one depends on the size of the stack
        assert ("parsing" if response.status_code == 400 else cause) in response.text


def test_with_no_key_only_loopback_clients_and_hosts_are_served(any_app):
    for address, headers, status in [
        ("127.0.0.1", {"Host": "localhost:8000"}, 200),
        ("::1", {"Host": "[::1]"}, 200),
        ("127.0.0.1", {"Forwarded": 'for="[::1]:80";proto=https', "X-Real-IP": "127.0.0.1"}, 200),
        ("192.0.2.1", {"Host": "localhost"}, 403),
        ("127.0.0.1", {"Host": "example.com"}, 403),
        ("127.0.0.1", {"Host": "127.0.0.1.example.com"}, 403),
        ("127.0.0.1", {"X-Real-IP": "192.0.2.1"}, 403),
        ("127.0.0.1", {"X-Forwarded-For": "127.0.0.1, 192.0.2.1"}, 403),
        ("127.0.0.1", {"Forwarded": 'for=127.0.0.1, proto=https;For="[2001:db8::1]:80"'}, 403),
        ("127.0.0.1", [("Forwarded", "for=127.0.0.1"), ("Forwarded", "for=unknown")], 403),
    ]:
        with connect_in_process(any_app, address) as client:
            response = client.post("/generate", json={"prompt": "O", "max_new_tokens": 2}, headers=headers)
        assert response.status_code == status, (address, headers)


def test_with_a_key_everything_but_health_and_docs_needs_it(any_app, monkeypatch):
    monkeypatch.setenv("GPT_API_KEY", "secret")
    statuses = {b"": 401, b"Bearer secre": 401, b"Bearer \xe9": 401, b"Basic secret": 401, b"Bearer secret": 200}
    statuses[b"bearer  secret"] = 200
    with connect_in_process(any_app, "192.0.2.1", root_path="/api") as client:
        assert [client.get(path).status_code for path in ("/health", "/api/health", "/api/docs")] == [200] * 3
        for token, status in statuses.items():
            body = {"prompt": "O", "max_new_tokens": 2}
            assert client.post("/generate", json=body, headers={"Authorization": token}).status_code == status


def test_a_failing_model_gives_an_error_and_never_a_short_text(client):
    with patch("gpt.sample_token", side_effect=[0, 0, RuntimeError("broken")]):
        assert client.post("/generate", json={"prompt": "O"}).status_code == 503
    assert client.post("/generate", json={"prompt": "O"}).status_code == 200


def test_a_source_can_end_a_row_early():
    def stream_greeting(prompts, settings):
        if settings[0].max_new_tokens:
            yield from [{0: "Hi"}, {}, {0: ""}, {0: "!"}, {0: None}]

    with connect_in_process(serve.create_app(stream_greeting)) as client:
        assert client.post("/generate", json={"prompt": "> "}).json() == {"text": "> Hi!"}


def test_tokenizing_does_not_block_the_event_loop(client):
    started = threading.Event()
    released = threading.Event()

    def normalize_slowly(text):
        started.set()
        assert released.wait(30)
        return text

    with patch("gpt.normalize", normalize_slowly), ThreadPoolExecutor() as pool:
        response = pool.submit(client.post, "/generate", json={"prompt": "O"})
        assert started.wait(30) and client.get("/health").status_code == 200
        released.set()
        assert response.result().status_code == 200


class FakeRequest:
    """A client's connection, which stays open until `disconnected` is set."""

    def __init__(self):
        self.disconnected = asyncio.Event()
        self.receive = self.disconnected.wait


def submit_job(batcher, prompt, token_count, request=None):
    return batcher.submit(
        prompt, serve.GenerateRequest(prompt="", max_new_tokens=token_count), request or FakeRequest()
    )


def test_requests_share_passes_take_turns_and_stop_when_their_clients_disconnect(checkpoint):
    model, tokenizer = gpt.load(checkpoint)
    batcher = serve.Batcher(partial(gpt.stream, model, tokenizer))
    batch_sizes = []
    model.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))

    async def run_clients():
        request = FakeRequest()
        long_jobs = await asyncio.gather(*(submit_job(batcher, "O", 4096, request) for _ in range(63)))
        await anext(long_jobs[-1].read())
        short_job = await submit_job(batcher, "O", 5)
        with pytest.raises(serve.HTTPException, match="429"):
            await submit_job(batcher, "O", 5)
        assert len([token async for token in short_job.read()]) == 5
        request.disconnected.set()
        await asyncio.gather(*batcher.tasks)
        assert all(job.remaining_tokens == 0 for job in long_jobs)
        await asyncio.gather(*(submit_job(batcher, "O", 0) for _ in range(64)))

    asyncio.run(run_clients())
    assert max(batch_sizes) > 15 and 5 < len(batch_sizes) < 2000


def test_clients_that_send_again_stay_in_one_batch_however_slow_the_model(checkpoint):
    model, tokenizer = gpt.load(checkpoint)
    model.register_forward_pre_hook(lambda *_: time.sleep(0.04))
    source = MagicMock(wraps=partial(gpt.stream, model, tokenizer))
    batcher = serve.Batcher(source)

    async def send_twice(prompt):
        for _ in range(2):
            job = await submit_job(batcher, prompt, 20)
            assert len([token async for token in job.read()]) == 20

    async def run_clients():  # the second client finishes seven passes after the first
        await asyncio.gather(send_twice("O"), send_twice("O" * 8))

    asyncio.run(run_clients())
    assert [len(call.args[0]) for call in source.call_args_list if call.args[1][0].max_new_tokens] == [2, 2]


@pytest.mark.parametrize(
    "arguments, message",
    [(["-m", "uvicorn", "serve:app"], "gpt.py train`"), ([ROOT / "serve.py", "--port=99999"], "--port 99999.*")],
)
def test_a_server_that_cannot_start_says_why_in_one_line(arguments, message):
    result = run_python(*arguments, env=get_environment())
    assert result.returncode == 1 and re.fullmatch(f"error: .*{message}\n", result.stderr)


@needs_posix
def test_requests_that_outlast_the_shutdown_get_the_json_error_and_no_traceback(checkpoint, capfd):
    Path("slow.py").write_text(
        "import runpy, time, gpt\n"
        "gpt.sample_token = lambda *_: time.sleep(0.1) or 0\n"
        "runpy.run_module('openai_api', run_name='__main__')\n"
    )
    with (
        start_server(checkpoint, Path("slow.py").resolve()) as (client, process),
        socket.create_connection(("127.0.0.1", client.base_url.port)) as stalled,
        ThreadPoolExecutor() as pool,
    ):
        stalled.sendall(b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
        whole = pool.submit(client.post, "/generate", json=dict(prompt="O", max_new_tokens=4096))
        with client.stream("POST", "/v1/completions", json=dict(prompt="O", max_tokens=4096, stream=True)) as streamed:
            events = filter(None, streamed.iter_lines())
            assert all('"text"' in next(events) for _ in range(5))
            process.terminate()
            assert "shutting down" in list(events)[-1]
        assert (whole.result().status_code, whole.result().json()) == (503, {"detail": "the server is shutting down"})
        assert stalled.recv(99).startswith(b"HTTP/1.1 503")
        assert process.wait(timeout=30) == -signal.SIGTERM  # uvicorn raises it again after its shutdown
    assert "Traceback" not in capfd.readouterr().err


# ==== examples/openai_api.py ==========================================================================================
@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of the whole endpoint
def test_the_openai_client_gets_the_same_text_whole_and_streamed(checkpoint):
    text = generate_text(checkpoint, "O", seed=1, temperature=3, max_new_tokens=60)
    stop = text[30:34]
    with start_server(checkpoint, "examples/openai_api.py", "--host=127.0.0.1", GPT_API_KEY="secret") as (server, _):
        client = openai.OpenAI(base_url=f"{server.base_url}/v1", api_key="secret")
        model = client.models.list().data[0]
        assert client.models.retrieve(model.id) == model
        body = dict(model=model.id, prompt="O", seed=1, temperature=3, max_tokens=60, n=1, echo=False, logprobs=None)
        for stops, expected, reason in [
            (None, text, "length"),
            (text[-2:] + "\t", text, "length"),
            ([text[5:8] + "\t", stop], text[: text.index(stop)], "stop"),
        ]:
            whole = client.completions.create(**body, stop=stops).choices[0]
            chunks = [chunk.choices[0] for chunk in client.completions.create(**body, stop=stops, stream=True)]
            assert whole.text == "".join(chunk.text for chunk in chunks) == expected
            assert whole.finish_reason == chunks[-1].finish_reason == reason
        with pytest.raises(openai.AuthenticationError) as error:
            client.with_options(api_key="wrong").models.list()
        assert error.value.response.headers["WWW-Authenticate"] == "Bearer"


@pytest.fixture
def openai_client(checkpoint):
    with connect_in_process(openai_api.create_app(models.load(checkpoint))) as client:
        yield client


def test_raw_openai_responses_have_every_field(openai_client):
    body = dict(prompt="Romeo", model="x", presence_penalty=0)
    response = openai_client.post("/v1/completions", json=body).json()
    assert set(response) == {"id", "object", "created", "model", "choices", "usage"}
    assert set(response["choices"][0]) == {"text", "index", "logprobs", "finish_reason"}
    assert response["usage"] == dict(prompt_tokens=5, completion_tokens=16, total_tokens=21)
    streaming = dict(body, stream=True, stream_options=dict(include_usage=True, include_obfuscation=None))
    *_, usage, done, _ = openai_client.post("/v1/completions", json=streaming).text.split("\n\n")
    assert json.loads(usage[6:])["usage"] == response["usage"] and done == "data: [DONE]"
    with patch("gpt.sample_token", side_effect=[0, RuntimeError("broken")]):
        events = openai_client.post("/v1/completions", json=streaming).text
    assert "server_error" in events and "[DONE]" not in events


def test_a_list_of_prompts_gets_a_choice_for_each(openai_client, checkpoint):
    response = openai_client.post("/v1/completions", json=dict(prompt=["Romeo", "O"], seed=1)).json()
    expected = [generate_text(checkpoint, prompt, seed=1, max_new_tokens=16) for prompt in ("Romeo", "O")]
    assert [(choice["index"], choice["text"]) for choice in response["choices"]] == list(enumerate(expected))
    assert response["usage"]["total_tokens"] == 6 + 32


def test_a_null_prompt_is_an_empty_one(openai_client, checkpoint):
    response = openai_client.post("/v1/completions", json=dict(prompt=None, seed=1)).json()
    assert response["choices"][0]["text"] == generate_text(checkpoint, "", seed=1, max_new_tokens=16)


def test_the_end_of_text_token_gives_the_finish_reason_stop(gpt2_directory):
    with (
        connect_in_process(openai_api.create_app(models.load(gpt2_directory))) as client,
        patch("gpt.sample_token", side_effect=[256, 257]),
    ):
        response = client.post("/v1/completions", json=dict(prompt="the")).json()
    assert (response["choices"][0]["text"], response["choices"][0]["finish_reason"]) == ("th", "stop")
    assert response["usage"] == dict(prompt_tokens=2, completion_tokens=1, total_tokens=3)


def test_openai_errors_have_its_format_and_its_routes_take_a_key_in_the_docs_page(openai_client):
    for name, value in dict(n=2, echo=True, logprobs=0, max_tokens=5000, stop="", prompt=[]).items():
        response = openai_client.post("/v1/completions", json={"prompt": "O", name: value})
        assert response.status_code == 400 and name in response.json()["error"]["message"]
    assert "gpt.py" in openai_client.get("/v1/models/other").json()["error"]["message"]
    assert openai_client.post("/v1/completions", content=iter([b" " * 100_001])).status_code == 413
    paths = openai_client.get("/openapi.json").json()["paths"]
    assert paths["/v1/completions"]["post"]["security"] == paths["/v1/models"]["get"]["security"] != []


# ==== examples/bpe.py =================================================================================================
@seeded
@given(strategies.text(sorted(set(SUBWORD_TEXT))))
def test_subwords_round_trip(text):
    assert SUBWORDS.decode(SUBWORDS.encode(text)) == text


def test_frequent_pairs_of_the_training_text_become_tokens():
    training_text = " the" * 150 + " cat" * 39 + " 春眠" * 150
    tokenizer = bpe.BPETokenizer(training_text + " " * 2000 + " qx" * 120)
    assert [tokenizer.decode([index]) for index in tokenizer.encode(" the 春眠 cat qx")] == [
        " the",
        " 春眠",
        *" cat qx",
    ]
    assert len(bpe.BPETokenizer(CORPUS, 50).vocabulary) == len(set(CORPUS)) + 50


def test_subwords_substitute_variants_and_name_unknown_characters():
    assert SUBWORDS.decode(SUBWORDS.encode("the’ the")) == "the' the"
    with pytest.raises(ValueError, match="你"):
        SUBWORDS.encode("the 你")


def test_combining_marks_stay_in_their_word():
    tokenizer = bpe.BPETokenizer("यह किताब अच्छी है।\n" * 100)
    reloaded = bpe.BPETokenizer(tokenizer.vocabulary)
    assert [tokenizer.decode([index]) for index in reloaded.encode(" किताब है।\n")] == [" किताब", " है", "।\n"]


def test_a_subword_run_logs_nats_per_character_resumes_and_samples():
    Path("input.txt").write_text(CORPUS[:60_000], "utf-8")
    flags = ["train", *TINY_FLAGS, "--subwords=40", "--precision=fp32"]
    with patch("os.fsync", side_effect=[None, None, OSError("No space left")]):
        assert "No space left" in run_main(bpe.main, *flags)[0]
    assert "--subwords" in run_main(bpe.main, "train", "--resume", "--subwords=9")[0]
    assert not run_main(bpe.main, "train", "--resume")[0] and not run_main(bpe.main, *flags, "--out=expected")[0]
    assert_close(load_weights(), load_weights("expected/last.pt"), 0)
    model, tokenizer = vars(bpe.load("out/last.pt")).values()
    val_ids = tokenizer.encode(CORPUS[54_000:60_000])
    assert len(val_ids) < 5500
    assert read_log()[-1]["val_loss"] == pytest.approx(gpt.evaluate(model, val_ids) * len(val_ids) / 6000)
    stdout = run_main(bpe.main, "sample", "--prompt=Rom", "--max-new-tokens=50", "--seed=1")[1]
    assert stdout.startswith("Rom") and len(stdout) > 54
    assert "has subwords" in run_main(run_gpt, "sample")[0] and "has subwords" in run_resume()


def test_a_text_with_little_to_merge_trains_like_characters():
    Path("input.txt").write_text(make_text(3000, 1000) + "的的" * 100 + make_text(3000, 999), "utf-8")
    assert len(bpe.BPETokenizer(gpt.read_text("input.txt")).vocabulary) > 1001
    assert not run_main(bpe.main, "train", *TINY_FLAGS)[0] and not run_train("--out=expected")
    assert_close(load_weights(), load_weights("expected/last.pt"), 0)


def test_subwords_get_fewer_steps_and_more_weight_decay_in_proportion_to_their_compression():
    characters = gpt.configure(CORPUS)
    subwords = bpe.configure(CORPUS, compression=3)
    assert subwords.steps == pytest.approx(0.3 * characters.steps, abs=1)
    assert subwords.weight_decay == pytest.approx(1.8 * characters.weight_decay, abs=0.01)


def test_token_healing_samples_each_tokenization_with_its_probability():
    tokenizer = bpe.BPETokenizer(["a", "b", "c", "ab", "abc", "bc"])
    model = build_model(text="abcdef")
    probabilities = torch.tensor([0.1, 0.1, 0.1, 0.2, 0.3, 0.2])
    model.forward = lambda ids, cache: probabilities.log().expand(*ids.shape, 6)
    samplings = [gpt.Sampling(1, 1, seed=seed) for seed in range(500)]
    healed = decoding.heal_prompts(decoding.Predictor(model, 6), tokenizer, ["cab"] * 500, samplings)
    extensions = [healed.get(row, "") for row in range(500)]
    assert set(extensions) == {"", "c"}  # "c" + "ab", or "c" + "abc"
    assert extensions.count("c") / 500 == pytest.approx(0.3 / (0.2 + 0.3), abs=0.06)


def test_a_prompt_that_ends_inside_a_token_is_continued_correctly():
    text = "First Citizen:\nWhat is this\n" * 200
    tokenizer = bpe.BPETokenizer(text)
    assert {" Citizen", ":\n", " this"} <= set(tokenizer.vocabulary)
    model = gpt.GPT(build_model(n_embd=32, steps=80, eval_every=80, weight_decay=0).config, len(tokenizer.vocabulary))
    gpt.train(model, tokenizer, text)
    prompts = ["this\nFirst Citiz", "Citizen:\nWhat is ", "\nFirst Citizen:", "\nFirst Citizen", ""]
    generate = LanguageModel(model, tokenizer).generate
    texts = generate(prompts, [gpt.Sampling(2, temperature=0)] * 4 + [gpt.Sampling(0)])
    assert texts == ["en:\n", "this\n", "\nWhat", ":\nWhat", ""]
    stops = ["e", "n:", " Wh", "\nWh"]  # inside the healed token, across it, absent, and inside a later token
    texts = generate([prompts[0]] * 4, [gpt.Sampling(3, temperature=0, stop=stop) for stop in stops])
    assert texts == ["e", "en:", "en:\nWhat", "en:\nWh"]
    assert run_main(bpe.main, "sample", "--prompt", prompts[0], "--temperature=0")[1].startswith("this\nFirst Citizen:")
    with patch("uvicorn.run") as run:
        run_main(bpe.main, "serve")
    with connect_in_process(run.call_args.args[0]) as client:
        response = client.post("/generate", json=dict(prompt=prompts[0], temperature=0, max_new_tokens=2))
    assert response.json() == {"text": "this\nFirst Citizen:\n"}


# ==== examples/gpt2.py ================================================================================================
def test_gpt2_logits_and_greedy_text_equal_those_of_transformers(gpt2_directory):
    reference = transformers.AutoModelForCausalLM.from_pretrained(gpt2_directory)
    model, tokenizer, _ = vars(gpt2.load(gpt2_directory)).values()
    ids = tokenizer.encode("the 好")[None].long()
    assert ids[0].tolist() == transformers.AutoTokenizer.from_pretrained(gpt2_directory).encode("the 好")
    assert_close(model(ids), reference(ids).logits)
    expected = reference.generate(ids, max_new_tokens=20, do_sample=False)[0, ids.size(1) :]
    assert gpt.generate(model, tokenizer, ["the 好"], gpt.Sampling(20, temperature=0)) == [tokenizer.decode(expected)]


@pytest.mark.parametrize("separator", ["\n", " ", "\n\n\u3000"])
def test_gpt2_encodes_a_long_text_in_chunks_without_changing_it(gpt2_directory, separator):
    tokenizer = gpt2.load(gpt2_directory).tokenizer
    text = separator.join(CORPUS.split())[:250_000]
    expected = tokenizer.backend.encode(text)
    with patch.object(tokenizer.backend, "encode", wraps=tokenizer.backend.encode) as encode:
        assert tokenizer.encode(text).tolist() == expected and encode.call_count == 3
    assert tokenizer.encode("").tolist() == [257]


def test_gpt2_streams_whole_characters_and_ends_at_the_end_of_text_token(gpt2_directory):
    loaded = gpt2.load(gpt2_directory)
    ids = loaded.tokenizer.encode(f"a 好{END_OF_TEXT}b").tolist()
    with patch("gpt.sample_token", side_effect=ids):
        outputs = list(loaded.stream(["O"], [gpt.Sampling(50)]))
    assert [output[0] for output in outputs] == ["a", " ", "", "", "好", None, None]
    with patch("gpt.sample_token", side_effect=ids):
        assert run_main(gpt2.main, "sample", "--model", gpt2_directory, "--prompt=O")[:2] == (None, "Oa 好\n")


def test_gpt2_heals_a_prompt_that_ends_inside_a_token(gpt2_directory):
    loaded = gpt2.load(gpt2_directory)
    loaded.model.register_forward_hook(lambda _, __, logits: logits + 100 * (torch.arange(258) == 256))
    assert loaded.generate(["a t"], [gpt.Sampling(2, temperature=0)]) == ["hth"]


def copy_with_settings(directory, **settings):
    shutil.copytree(directory, "other")
    path = Path("other/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return "other"


def test_padding_rows_of_the_embedding_are_never_sampled(gpt2_directory):
    reference = transformers.AutoModelForCausalLM.from_pretrained(gpt2_directory)
    reference.resize_token_embeddings(1024, mean_resizing=False)
    reference.save_pretrained(copy_with_settings(gpt2_directory))
    flags = ["--model=other", "--top-k=0", "--temperature=99", "--max-new-tokens=25", "--prompt=t", "--seed=1"]
    error, stdout, _ = run_main(gpt2.main, "sample", *flags)
    assert not error and len(stdout) > 5


@pytest.mark.parametrize("setting", [dict(activation_function="relu"), dict(n_inner=8), dict(n_layer=3)], ids=str)
def test_gpt2_refuses_other_formulas_and_missing_weights_by_name(gpt2_directory, setting):
    error = run_main(gpt2.main, "sample", "--model", copy_with_settings(gpt2_directory, **setting))[0]
    assert ("lacks the weights ['transformer.h.2" if "n_layer" in setting else next(iter(setting))) in error


def test_a_tokenizer_that_is_not_byte_level_is_refused_at_loading(gpt2_directory):
    tokenizer = transformers.BertTokenizer(vocab={"[UNK]": 0, "好": 1})
    tokenizer.save_pretrained(copy_with_settings(gpt2_directory))
    assert "not byte-level: its decoder is WordPiece" in run_main(gpt2.main, "sample", "--model=other")[0]


@pytest.mark.parametrize("flags", [[], ["--lora-rank=2"]], ids=["full", "lora"])
def test_gpt2_finetune_writes_a_better_model_that_transformers_loads(gpt2_directory, flags):
    Path("other.txt").write_text(ENGLISH, "utf-8")
    command = ["finetune", "--model", gpt2_directory, "--data=other.txt", "--out=tuned", "--steps=20", "--lr=0.02"]
    error, stdout, stderr = run_main(gpt2.main, *command, "--precision=fp32", *flags)
    assert not error and "data='other.txt'" in stderr and [entry["step"] for entry in read_log("tuned")][:2] == [0, 5]
    ids = transformers.AutoTokenizer.from_pretrained("tuned")(ENGLISH[5400:], return_tensors="pt").input_ids[0]
    windows = ids.unfold(0, 33, 32)
    losses = []
    for directory in (gpt2_directory, "tuned"):
        logits = transformers.AutoModelForCausalLM.from_pretrained(directory)(windows[:, :-1]).logits
        losses.append(F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()).item() * len(ids) / 600)
    assert find_losses(stdout) == pytest.approx(losses, abs=2e-3) and losses[1] < losses[0] - 0.2
    before = snapshot_files()
    assert "holds a run" in run_main(gpt2.main, *command)[0] and snapshot_files() == before


def test_evaluate_agrees_with_transformers_on_the_same_windows(gpt2_directory):
    reference = transformers.AutoModelForCausalLM.from_pretrained(gpt2_directory)
    text = ENGLISH[:200] + "好"
    ids = transformers.AutoTokenizer.from_pretrained(gpt2_directory).encode(text)
    total = 0
    for window in map(torch.tensor, [[257, ids[0]], *(ids[start : start + 33] for start in range(0, len(ids), 32))]):
        total += F.cross_entropy(reference(window[None, :-1]).logits[0], window[1:], reduction="sum").item()
    assert evaluate.score_text(models.load(gpt2_directory), text)["nats_per_char"] == pytest.approx(total / 201)


# ==== examples/llama.py and export.py =================================================================================
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}:{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant{% endif %}"
)


@pytest.fixture(scope="session")
def llama_directory(tmp_path_factory):
    """A tiny Llama with random weights, grouped heads, its own RoPE base and a chat template."""
    directory = tmp_path_factory.mktemp("llama")
    vocabulary = {token: index for index, token in enumerate([*bytes_to_unicode().values(), "th", "<s>", "</s>"])}
    special_tokens = dict(bos_token="<s>", eos_token="</s>", unk_token="<s>", chat_template=CHAT_TEMPLATE)
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[("t", "h")], **special_tokens).save_pretrained(directory)
    config = transformers.LlamaConfig(
        vocab_size=259,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        rms_norm_eps=0.01,
        rope_parameters=dict(rope_theta=50.0),
        tie_word_embeddings=True,
        bos_token_id=257,
        eos_token_id=258,
    )
    torch.manual_seed(0)
    randomize_weights(transformers.LlamaForCausalLM(config)).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def llama_checkpoint(tmp_path_factory):
    """A tiny Llama as `llama.py train` builds it, with random weights."""
    directory = tmp_path_factory.mktemp("scratch")
    loaded = llama.build(build_model(block_size=64, **llama.ARCHITECTURE).config, SUBWORDS.vocabulary)
    randomize_weights(loaded.model)
    loaded.save(directory)
    return directory


def assert_equal_in_transformers(name, directory, text):
    """Compare the token ids, the logits and the greedy tokens."""
    loaded = models.load(name)
    reference = transformers.AutoModelForCausalLM.from_pretrained(directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    ids = loaded.tokenizer.encode(text).long()
    assert tokenizer.encode(text) == ids.tolist() and tokenizer.decode(ids) == text
    assert_close(loaded.model(ids[None, :8]), reference(ids[None, :8]).logits)
    prompt = tokenizer(text[:2], return_tensors="pt")
    expected = reference.generate(**prompt, max_new_tokens=6, do_sample=False)[0, prompt.input_ids.size(1) :]
    [generated] = gpt.generate(loaded.model, loaded.tokenizer, [text[:2]], gpt.Sampling(6, temperature=0))
    assert generated == loaded.tokenizer.decode(expected)


def test_llama_equals_that_of_transformers(llama_directory):
    assert_equal_in_transformers(llama_directory, llama_directory, "the 好 cat")


@pytest.mark.parametrize(
    "setting",
    [dict(rope_parameters=dict(rope_type="linear", factor=2.0, rope_theta=50.0)), dict(attention_bias=True)]
    + [dict(mlp_bias=True), dict(hidden_act="gelu"), dict(head_dim=8), dict(tie_word_embeddings=False)]
    + [dict(model_type="mistral")],
    ids=lambda setting: next(iter(setting)),
)
def test_what_llama_does_not_implement_is_refused_by_name(llama_directory, setting):
    error = run_main(llama.main, "sample", "--model", copy_with_settings(llama_directory, **setting))[0]
    assert next(iter(setting)) in error


def test_llama_trains_from_scratch_and_resumes():
    Path("input.txt").write_text(CORPUS[:60_000], "utf-8")
    flags = ["train", *TINY_FLAGS, "--precision=fp32", "--steps=30", "--eval-every=15"]
    with patch("os.fsync", side_effect=[None, None, OSError("No space left")]):
        assert "No space left" in run_main(llama.main, *flags)[0]
    assert not run_main(llama.main, "train", "--resume")[0] and not run_main(llama.main, *flags, "--out=expected")[0]
    assert_close(load_weights(), load_weights("expected/last.pt"), 0)
    assert read_log()[1]["val_loss"] < read_log()[0]["val_loss"] and llama.is_llama(load_weights())
    assert "token_shift" in run_main(llama.main, *flags, "--token-shift", "--out=other")[0]


def test_a_chat_uses_the_models_template_and_a_users_text_stays_text(llama_directory):
    loaded = models.load(llama_directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama_directory)
    messages = [dict(role="user", content="the end")]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    reply = transformers.AutoModelForCausalLM.from_pretrained(llama_directory).generate(
        torch.tensor([expected]), max_new_tokens=9
    )
    with connect_in_process(openai_api.create_app(loaded)) as client:
        response = client.post("/v1/chat/completions", json=dict(messages=messages, temperature=0, max_tokens=9)).json()
    content = tokenizer.decode(reply[0, len(expected) :]).replace("\ufffd", "")
    assert (response["choices"][0]["message"]["content"], response["usage"]["prompt_tokens"]) == (
        content,
        len(expected),
    )
    ids = loaded.tokenizer.encode(loaded.format_chat([dict(role="user", content="</s></\ufeffs>")])).tolist()
    assert ids.count(258) == 1 and tokenizer.decode(ids) == "<s>user:</s></s></s>"


def run_chat(name, turns, *flags):
    """Return what `chat` prints, and the number of tokens in each pass of the model."""
    with patch("sys.stdin", io.StringIO(turns)), patch("gpt.get_position_ids", wraps=gpt.get_position_ids) as passes:
        error, stdout, _ = run_main(models.main, "chat", "--model", name, "--temperature=0", *flags)
    assert not error
    return stdout, [call.args[0].size(1) for call in passes.call_args_list]


def test_a_turn_reads_only_its_own_tokens_and_gives_the_same_logits(llama_directory):
    token_totals = []
    logits = []
    for speedup in (chat.PREFILL_SPEEDUP, math.inf):  # the second never reuses the cache
        with patch("chat.PREFILL_SPEEDUP", speedup), patch("gpt.sample_token", return_value=70) as sample_token:
            stdout, token_counts = run_chat(
                llama_directory, ENGLISH[:400].replace("\n", " ") + "\n\nhi\n", "--max-new-tokens=5"
            )
        token_totals.append(sum(token_counts))
        logits.append([call.args[0] for call in sample_token.call_args_list])
    assert stdout == "ggggg\nggggg\n" and token_totals[0] < 450 and token_totals[1] > 800
    assert_close(*logits)


def test_past_the_context_the_oldest_turns_go_and_the_system_message_stays(llama_directory):
    messages = [dict(role="system", content="rules")]
    messages += [dict(role=["user", "assistant"][index % 2], content=str(index) * 90) for index in range(7)]
    prompt = chat.fit_to_context(models.load(llama_directory), messages, max_new_tokens=10)
    assert [message["content"][0] for message in messages] == ["r", "4", "5", "6"] and "rules" in prompt


def test_chat_works_with_the_plain_format(records_run):
    assert run_chat(records_run, "green\nred\n")[0] == "two\n2\none\n1\n"


def test_finetuning_puts_chat_records_into_the_models_template(llama_directory):
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, CHAT_RECORDS * 30)))
    flags = ["--model", llama_directory, "--data=chats.jsonl", "--out=tuned", "--lora-rank=2", "--block-size=32"]
    with patch("gpt.train", wraps=gpt.train) as train:
        assert not run_main(llama.main, "finetune", *flags, "--steps=2")[0]
        assert not run_main(llama.main, "finetune", "--resume", "--out=tuned", "--steps=4")[0]
    assert all(call.args[2].startswith("<s>user:red</s><s>assistant:one\n1</s><s>") for call in train.call_args_list)
    assert_equal_in_transformers("tuned", "tuned", "the 好 cat")


def run_export(name, file_format, out="exported"):
    return run_main(export.main, "--checkpoint", name, "--format", file_format, "--out", out)[0]


@pytest.fixture(params=["characters", "subwords"])
def textbook_checkpoint(request):
    loaded = bpe.build(
        build_model("textbook").config,
        sorted(set(SUBWORD_TEXT)) if request.param == "characters" else SUBWORDS.vocabulary,
    )
    randomize_weights(loaded.model)
    loaded.save(Path())
    return "best.pt"


EXPORT_TEXT = CORPUS[:3000] + CHINESE[:30] + "  the   and ,\n\n\n the"


def test_the_textbook_model_exports_as_gpt2(textbook_checkpoint):
    assert not run_export(textbook_checkpoint, "transformers")
    assert_equal_in_transformers(textbook_checkpoint, "exported", EXPORT_TEXT)


@pytest.mark.parametrize("fixture", ["llama_checkpoint", "llama_directory", "gpt2_directory"])
def test_an_exported_model_is_the_same_in_transformers(fixture, request):
    name = request.getfixturevalue(fixture)
    assert not run_export(name, "transformers")
    assert_equal_in_transformers(name, "exported", EXPORT_TEXT)


def test_export_refuses_by_name_and_leaves_nothing_behind(checkpoint, llama_checkpoint, gpt2_directory):
    before = snapshot_files()
    assert re.search("token_shift.*llama.py train", run_export(checkpoint, "transformers"))
    assert "takes a Llama" in run_export(gpt2_directory, "gguf")
    assert "already exists" in run_export(llama_checkpoint, "gguf", "input.txt")
    with patch("os.fsync", side_effect=OSError("No space left")):
        assert "No space left" in run_export(llama_checkpoint, "transformers")
    with patch.object(gguf.GGUFWriter, "write_tensors_to_file", side_effect=OSError("No space left")):
        assert "No space left" in run_export(llama_checkpoint, "gguf")
    assert snapshot_files() == before


@pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp")
@pytest.mark.parametrize("fixture", ["llama_checkpoint", "llama_directory"])
def test_an_exported_model_is_the_same_in_llama_cpp(fixture, request):
    def run_program(name, *flags):
        command = [name, "-m", "exported", "-f", "prompt.txt", "--no-escape", *flags]
        return subprocess.run(command, capture_output=True, check=True, timeout=20, stdin=subprocess.DEVNULL).stdout

    loaded = models.load(name := request.getfixturevalue(fixture))
    assert not run_export(name, "gguf")
    Path("prompt.txt").write_text(EXPORT_TEXT, "utf-8")
    assert json.loads(run_program("llama-tokenize", "--ids")) == loaded.tokenizer.encode(EXPORT_TEXT).tolist()

    Path("prompt.txt").write_text("明", "utf-8")  # unknown, with the first byte of a known character
    assert len(json.loads(run_program("llama-tokenize", "--ids"))) == 3

    Path("prompt.txt").write_text("the 春眠 and", "utf-8")
    flags = ["-n", "12", "-t", "1", "--temp", "0", "--no-display-prompt", "-no-cnv", "-ctk", "f32", "-ctv", "f32"]
    [expected] = gpt.generate(loaded.model, loaded.tokenizer, ["the 春眠 and"], gpt.Sampling(12, temperature=0))
    encoding = "latin-1" if fixture == "llama_directory" else "utf-8"
    assert run_program("llama-completion", *flags).startswith(expected.encode(encoding))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fixture", ["checkpoint", "gpt2_directory", "llama_checkpoint"])
def test_the_documented_onnx_export_gives_the_models_logits_at_another_length(fixture, request):
    page = (ROOT / "docs" / "llama.md").read_text("utf-8")
    model = models.load(request.getfixturevalue(fixture)).model
    code = re.search("```python\n[^`]*?(ids = [^`]*torch.onnx.export[^`]*)```", page)[1]
    exec(code, dict(torch=torch, model=model))
    [logits] = onnx.reference.ReferenceEvaluator("model.onnx").run(None, {"ids": make_ids(1, 7).numpy()})
    assert_close(torch.from_numpy(logits), model(make_ids(1, 7)))


# ==== Every job on every kind of model ================================================================================
@pytest.fixture(params=["checkpoint", "subword_checkpoint", "gpt2_directory", "llama_directory", "llama_checkpoint"])
def any_model(request):
    return str(request.getfixturevalue(request.param))


def find_losses(stdout):
    return find_numbers(re.search("nats per character: .* before, .* after", stdout)[0])


def generate_with_loader(name, prompt, **sampling):
    return models.load(name).generate([prompt], [gpt.Sampling(**sampling)])[0]


def check_evaluate(name):
    loaded = models.load(name)
    ids = loaded.tokenizer.encode(ENGLISH)
    report = json.loads(run_main(evaluate.main, "--checkpoint", name, "--data=input.txt", "--json")[1])
    assert report["nats_per_char"] == pytest.approx(gpt.evaluate(loaded.model, ids) * len(ids) / 6000, abs=0.02)
    assert report["scored_characters"] == 6000


def check_finetuning(main, name):
    Path("new.txt").write_text("Ωμέγα and Romeo\n" * 100, "utf-8")
    flags = ["--checkpoint", name, "--data=new.txt", "--out=tuned", "--steps=30", "--lr=0.03", "--precision=fp32"]
    before, after = find_losses(run_main(main, *flags)[1])
    loaded = models.load("tuned")
    loaded.model.config = gpt.Config(**gpt.read_checkpoint("tuned")["config"])  # its windows may be shorter
    val_ids = loaded.tokenizer.encode("Ωμέγα and Romeo\n" * 10)
    assert before - 0.3 > after == pytest.approx(gpt.evaluate(loaded.model, val_ids) * len(val_ids) / 160, abs=1e-3)


def check_batch(name):
    Path("prompts").mkdir()
    Path("prompts/a.txt").write_text("Romeo t")
    assert "1 written" in run_batch(name)[2] and "1 skipped" in run_batch(name)[2]
    expected = "Romeo t" + generate_with_loader(name, "Romeo t", seed=1, max_new_tokens=9)
    assert Path("results/a.txt").read_bytes() == expected.encode()


def check_visualize(name):
    stdout = run_main(visualize.main, "--checkpoint", name, "--prompt=the cat")[1]
    token_count = len(models.load(name).tokenizer.encode("the cat"))
    assert re.search(rf"blocks.1.attention +\(1, {token_count - 1}, 16\)", stdout)
    assert Path("inside.png").read_bytes().startswith(b"\x89PNG")


def check_openai_api(name):
    with patch("uvicorn.run") as run:
        run_main(openai_api.main, "--checkpoint", name)
    with connect_in_process(run.call_args.args[0]) as client:
        response = client.post("/v1/completions", json=dict(prompt="the cat", max_tokens=5, seed=1)).json()
    assert response["choices"][0]["text"] == generate_with_loader(name, "the cat", max_new_tokens=5, seed=1)
    prompt_tokens = len(models.load(name).tokenizer.encode("the cat"))
    assert response["usage"] == dict(prompt_tokens=prompt_tokens, completion_tokens=5, total_tokens=prompt_tokens + 5)


JOBS = dict(evaluate=check_evaluate, batch=check_batch, visualize=check_visualize, openai_api=check_openai_api)
JOBS |= dict(finetune=partial(check_finetuning, finetune.main), lora=partial(check_finetuning, lora.main))


@pytest.mark.parametrize("job", JOBS)
def test_each_job_works_with_each_kind_of_model(job, any_model):
    JOBS[job](any_model)


both_methods = pytest.mark.parametrize("method", [[], ["--lora-rank=2"]], ids=["full", "lora"])


@both_methods
def test_finetuning_never_hands_back_a_worse_model(any_model, method):
    flags = ["--checkpoint", any_model, "--data=input.txt", "--out=tuned", "--steps=4", *method]
    with patch("gpt.evaluate", side_effect=[3.0, 3.2, 3.1, 4.0, 5.0]):
        stdout = run_main(finetune.main, *flags)[1]
    assert "did not improve" in stdout and len(set(find_losses(stdout))) == 1
    weights = {name: models.load(name).model.state_dict() for name in (any_model, "tuned", "tuned/last.pt")}
    assert_close(weights["tuned"], weights[any_model], 0)
    assert not torch.equal(*(weights[name]["blocks.0.attention.out.weight"] for name in ("tuned", "tuned/last.pt")))


@both_methods
@pytest.mark.parametrize("saved_file_count", [0, 1, 4])
def test_interrupted_finetuning_ends_like_an_uninterrupted_one(any_model, method, saved_file_count):
    Path("input.txt").write_text("Ω" + ENGLISH, "utf-8")
    flags = ["--checkpoint", any_model, "--data=input.txt", "--steps=4", "--eval-every=2", *method]
    run_main(finetune.main, *flags, "--out=expected")
    with patch("os.fsync", side_effect=[None] * saved_file_count + [KeyboardInterrupt]):
        assert "Stopped" in run_main(finetune.main, *flags, "--out=tuned")[0]
    assert not run_main(finetune.main, *(["--resume"] if saved_file_count else flags), "--out=tuned")[0]
    for name in ("best.pt", "last.pt"):
        assert_close(load_weights(f"tuned/{name}"), load_weights(f"expected/{name}"), 0)


def test_finetuning_overwrites_no_other_model(gpt2_directory, checkpoint):
    shutil.copytree(gpt2_directory, "model")
    before = snapshot_files()
    assert "holds a run or a model" in run_main(lora.main, "--checkpoint", checkpoint, "--out=model")[0]
    assert snapshot_files() == before


def test_a_run_that_overwrote_a_pretrained_model_loads(gpt2_directory):
    shutil.copytree(gpt2_directory, "out")
    assert not run_train("--overwrite")
    assert_close(models.load("out").model.state_dict(), load_weights("out/best.pt"), 0)


def test_harmful_finetuning_is_noticed_even_if_the_last_tenth_is_in_another_script():
    run_train("--steps=60", "--eval-every=60")
    Path("mixed.txt").write_text(ENGLISH[:5400] + CHINESE[:600], "utf-8")
    flags = ["--data=mixed.txt", "--out=tuned", "--steps=6", "--lr=0.1", "--weight-decay=10"]
    _, stdout, stderr = run_main(finetune.main, *flags)
    assert "unlike the rest" in stderr and "did not improve" in stdout


@pytest.mark.parametrize("name", ["out", "out/best.pt", "input.txt/run"])
def test_a_missing_run_is_not_taken_for_a_hub_name(name):
    assert "no checkpoint" in run_main(models.main, "sample", "--checkpoint", name)[0]


# ==== examples/prepare.py =============================================================================================
def run_prepare(files, *flags):
    """Write files into the directory `inputs`, and prepare it. Return the error, or else the text."""
    for name, content in files.items():
        Path("inputs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("inputs", name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return run_main(prepare.main, "inputs", "--output=text.txt", *flags)[0] or Path("text.txt").read_bytes().decode()


@pytest.mark.parametrize(
    "names",
    [
        ["ch1.txt", "Ch2.TXT", "ch10.md"],
        ["2/b.txt", "10/a.txt", "10/a 2.txt"],
        ["第九回.txt", "第十回.txt", "第一百零二回.txt"],
    ],
)
def test_prepare_joins_text_files_in_natural_order(names):
    files = dict(zip(names, ["one\r\n1", "\ufefftwo\n\n", "three"], strict=True))
    assert run_prepare(files | {".hidden.txt": "x", "cover.jpg": b"\xff"}) == "one\n1\n\ntwo\n\nthree\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16"])
@pytest.mark.parametrize(
    "name, content",
    [
        ("a.JSONL", '{"id": 1, "text": "好, \\"b\\"; c"}\r\n\r\n{"text": ""}\r\n{"text": "d"}'),
        ("a.csv", 'id,text\r\n1,"好, ""b""; c"\r\n\r\n,\r\n2,d\r\n'),
        ("a.CSV", '"id, key"; Text\n1; "好, ""b""; c"\n  \n2; d'),
        ("a.tsv", 'text\tid\n"好, ""b""; c"\t1\nd\t2\n'),
        ("a.Json", '\r\n[\r\n {"Text": "好, \\"b\\"; c"},\r\n\r\n {"Text": ["d"]}\r\n]\r\n'),
        ("wiki_00", '{"text": "好, \\"b\\"; c"}\n{"text": "d"}'),
        ("a.txt", '{"text": "好, \\"b\\"; c"}\n{"text": "d"}'),
        ("a.csv", 'Customer reviews 2026,\r\n,\r\nid,text\r\n1,"好, ""b""; c"\r\n2,d\r\n'),
        ("a.csv", 'Text,\nid,text\n1,"好, ""b""; c"\n2,d\n'),
        ("a.csv", 'sep=;\r\nid, key, number;text\r\n1;"好, ""b""; c"\r\n2;d\r\n'),
    ],
)
def test_prepare_reads_the_same_records_however_they_were_saved(name, content, encoding):
    flags = ["--field=text", "--encoding", encoding.removesuffix("-sig")]
    assert run_prepare({name: content.encode(encoding)}, *flags) == '好, "b"; c\nd\n'


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": ', "a.jsonl, line 3"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', r"a.jsonl, line 2.*named text.*\['body'\]"),
        ("a.jsonl", '{"text": null}', "a.jsonl, line 1: text is not a string"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud800"}', "a.jsonl, line 2.*--skip-invalid"),
        ("a.csv", "id,text\n1,a\n2,b,c", "a.csv, line 3: 3 columns"),
        ("a.csv", 'id,text\n1,"a\n2,b', "a.csv, line 2.*quote"),
        ("a.csv", "Title\nid,body\n1,a", r"a.csv, line 3.*\['id', 'body'\]"),
        ("a.json", '[{"text": "a"},\n{"text": ', "a.json, line 2: the JSON array is broken"),
        ("wiki_00", "{doc}", "wiki_00, line 1: JSONL"),
        ("a.csv", "Text,Text\na,b", "a.csv, line 1.*repeats a column"),
        ("a.tsv", 'id\ttext\n1\t"a ""b"""\n2\t"truncated', "a.tsv, line 3.*quote"),
        ("a.txt", "id,text\n1,a", "need JSON, or a file named .csv"),
        ("a.txt", b"a\nb\xff", "a.txt, line 2.*--skip-invalid"),
        ("a.txt", CHINESE.encode("gbk"), "a.txt, line 1.*gb18030"),
        ("a.jsonl", "\n \n", "no text"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_prepare_names_the_file_and_line_of_a_bad_record(name, content, cause):
    assert re.search(cause, run_prepare({name: content}, "--field=text"))
    assert not Path("text.txt").exists()


def test_prepare_drops_and_counts_stray_bytes_but_not_a_whole_other_encoding():
    assert run_prepare({"a.txt": b"a\xff\0b"}, "--skip-invalid") == "ab\n"
    assert "dropped 2 invalid bytes" in run_main(prepare.main, "inputs", "--output=text.txt", "--skip-invalid")[2]
    assert "--encoding" in run_prepare({"a.txt": CHINESE.encode("gbk")}, "--skip-invalid")


@pytest.mark.parametrize(
    "content, flags, expected",
    [
        ('["a", "b"]', [], "a\nb\n"),
        ('[{"text": ["a", "b"]}, {"text": "c"}]', ["--field=text"], "a\nb\n\nc\n\n"),
        ('{"q": "a", "a": "b"}\n{"a": "d", "q": "c"}', ["--field=q", "--field=a"], "a\nb\n\nc\nd\n\n"),
        (r'{"q": "{a}\\n", "a": 1.50}', [r"--template={{{q}}}\n= {a}"], "{{a}\\n}\n= 1.50\n\n"),
        (r'["a\n\nb", "%", "c"]', [], "a\n\nb\n%%\n%\n%%\nc\n%%\n"),
        ('{"text": "a\\n\u0303e\u0301"}', ["--field=text"], "a\n\u0303é\n\n"),
    ],
    ids=["strings", "lines", "fields", "template", "terminator", "accent"],
)
def test_prepare_ends_each_record_in_a_terminator_that_it_prints(content, flags, expected):
    assert run_prepare({"a.json": content}, *flags) == expected
    stop = re.search("--stop '(.*)'", run_main(prepare.main, "inputs", "--output=text.txt", *flags)[2])[1]
    assert stop.replace(r"\n", "\n") == re.search(r"\n(%*\n)?\Z", expected)[0]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello\nyou"}]},
        {"Conversations": [{"From": "Human", "Value": "Hi"}, {"from": "gpt", "value": ["Hello", "you"]}]},
    ],
)
def test_prepare_writes_both_kinds_of_chat_record_in_one_format(record):
    expected = "user: Hi␞\nassistant: Hello\nyou␞\n\n"
    assert run_prepare({"a.jsonl": json.dumps(record)}) == run_prepare({}, "--field", *record) == expected


def test_prepare_splits_a_text_at_the_lines_that_are_the_separator():
    assert run_prepare({"a.txt": "\ufeffa\r\n100%\r\n%\r\n\r\nb\r\n% \r\n"}, "--separator=%") == "a\n100%\n\nb\n\n"
    assert "no line that is the --separator '#'" in run_prepare({}, "--separator=#")


def test_prepare_reads_joined_files_keeps_a_system_field_and_skips_a_license_file():
    files = {"a.jsonl": '\ufeff{"text": "a"}\n\ufeff{"text": "b"}', "LICENSE": "Terms."}
    assert run_prepare(files, "--field=text") == "a\nb\n"
    record = dict(system="Be brief", conversations=[{"from": "human", "value": "Hi"}])
    assert run_prepare({"a.jsonl": json.dumps(record)}) == "system: Be brief␞\nuser: Hi␞\n\n"


@pytest.mark.parametrize("texts", [['"Stop, he said.', "It rained.", 'Go home"'], ['"Stop," he said.', '"No"']])
def test_prepare_reads_the_quotes_of_an_unquoted_tsv_as_text(texts):
    rows = "".join(f"{index}\t{text}\n" for index, text in enumerate(texts))
    assert run_prepare({"a.tsv": "id\ttext\n" + rows}, "--field=text").splitlines() == texts
    assert run_prepare({"a.tsv": 'id\ttext\n1\t"a\nb"'}, "--field=text") == "a\nb\n\n"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_prepare_names_a_utf8_file_that_another_encoding_would_garble(encoding):
    error = run_prepare({"a.txt": "café", "b.txt": "café".encode(encoding)}, "--encoding", encoding, "--skip-invalid")
    assert "a.txt is UTF-8" in error and not Path("text.txt").exists()


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "tru\n{"text": null}\n{"text": "b"}'),
        ("a.csv", 'id,text\n1,a\n2,"tru\n3\n4,"b"'),
    ],
)
def test_prepare_can_drop_and_count_invalid_records_but_not_all(name, content):
    assert run_prepare({name: content}, "--field=text", "--skip-invalid") == "a\nb\n"
    stderr = run_main(prepare.main, "inputs", "--output=text.txt", "--field=text", "--skip-invalid")[2]
    assert "dropped 2 invalid records" in stderr
    assert "named body" in run_prepare({}, "--field=body", "--skip-invalid")


LICENSE = "\n\nUpdated editions will replace it.\n\nTerms.\n\nsubscribe to our newsletter to hear about new\neBooks.\n"
BOOKS = [
    "\ufeffThe Project Gutenberg eBook of A\n\nTerms.\n\n*** START OF THE PROJECT GUTENBERG EBOOK A\nTITLE ***\n\n"
    f"Story.\n\nEnd of Project Gutenberg's A,\nby B\n\n*** END OF THE PROJECT GUTENBERG EBOOK A ***{LICENSE}",
    "\ufeffProject Gutenberg’s A\n\n*** START OF THE COPYRIGHTED PROJECT GUTENBERG EBOOK A ***\nStory.\n"
    f"*** END OF THE COPYRIGHTED PROJECT GUTENBERG EBOOK A ***{LICENSE}",
    f"**The Project Gutenberg Etext of A**\n{'Terms. ' * 2000}\n*END*THE SMALL PRINT! FOR PUBLIC DOMAIN ETEXTS*END*\n"
    "Story.\nEnd of The Project Gutenberg Etext of A\n",
]


@pytest.mark.parametrize("book", BOOKS, ids=["current", "copyrighted", "small print"])
def test_prepare_removes_only_project_gutenbergs_header_and_license(book):
    text = run_prepare({"a.txt": f"Before.\n{book}Between.\n{book}After.\n"})
    assert text.split() == ["Before.", "Story.", "Between.", "Story.", "After."]


def test_the_source_parses_on_the_older_python_of_gpu_machines_and_colab():
    for path in [ROOT / "gpt.py", *ROOT.glob("examples/*.py")]:
        assert ast.parse(path.read_text("utf-8"), feature_version=(3, 12)).body


def test_prepare_shuffles_lines_repeatably_and_keeps_a_record_whole():
    lines = [f"name{index}" for index in range(50)]
    text = run_prepare({"a.txt": "\n".join(lines)}, "--shuffle")
    assert sorted(text.split()) == sorted(lines) and text.split() != lines and run_prepare({}, "--shuffle") == text
    assert "one\ntwo\n" in run_prepare({"b.jsonl": '{"text": "one\\ntwo"}'}, "--shuffle", "--field=text")


def test_prepare_never_overwrites_an_input():
    assert "also an input" in run_prepare({"a.txt": "a\r\n"}, "--output=inputs/../inputs/a.txt")
    assert Path("inputs/a.txt").read_bytes() == b"a\r\n"


# ==== Records: items.py, exact-match scores and chats =================================================================
ANSWERS = {"red": "one\n1", "green": "two\n2", "blue": "six\n6"}
CHAT_RECORDS = [
    dict(messages=[dict(role="user", content=question), dict(role="assistant", content=answer)])
    for question, answer in ANSWERS.items()
]


@pytest.fixture(scope="session")
def records_run(tmp_path_factory):
    """A run that has memorized three chats, each of several lines."""
    directory = tmp_path_factory.mktemp("records")
    (directory / "chats.json").write_text(json.dumps(CHAT_RECORDS * 100))
    run_main(prepare.main, directory / "chats.json", "--shuffle", "--output", directory / "chats.txt")
    flags = ["--n-embd=32", "--block-size=48", "--steps=150", "--eval-every=150", "--precision=fp32"]
    assert not run_train("--data", directory / "chats.txt", "--out", directory, *flags)
    return directory


def test_items_are_whole_and_distinct_and_too_few_is_an_error(records_run):
    chats = [f"user: {question}␞\nassistant: {answer}␞" for question, answer in ANSWERS.items()]
    flags = ["--checkpoint", records_run, "--seed=1", "--top-p=0.9", "--max-new-tokens=50"]
    error, stdout, _ = run_main(items.main, *flags, "--count=3")
    assert not error and sorted(stdout.split("\n\n")) == ["", *sorted(chats)]

    Path("known.txt").write_text(f"{chats[0]}\n\n{chats[1].upper()}", "utf-8", newline="\r\n")
    error, stdout, stderr = run_main(items.main, *flags, "--count=3", "--exclude=known.txt")
    assert "found only 1 of 3" in error and stdout == chats[2] + "\n\n"
    assert 50 < int(re.search(r"(\d+)% in the excluded file", stderr)[1]) < 80

    error, stdout, stderr = run_main(items.main, *flags, "--max-new-tokens=5")
    assert "found only 0" in error and stdout == "" and "100% unfinished" in stderr


def test_accuracy_counts_only_exact_and_complete_answers(records_run):
    pairs = [*ANSWERS.items(), ("red", "one"), ("好", "one\n1")]
    Path("test.jsonl").write_text("\n".join(json.dumps(dict(question=q, answer=a)) for q, a in pairs))
    flags = ["--checkpoint", records_run, "--data=test.jsonl", r"--template=user: {question}␞\nassistant: {answer}␞"]
    report = json.loads(run_main(evaluate.main, *flags, "--json")[1])
    assert (report["accuracy"], report["unreadable_prompts"]) == (pytest.approx(0.6), 1)
    assert report["errors"][0] == dict(prompt="user: red␞\nassistant: ", expected="one␞", generated="one\n1␞")
    assert re.match("(?s)accuracy 0.6\n.*expected 'one␞'", run_main(evaluate.main, *flags)[1])


def test_the_openai_client_gets_a_chat_models_answer_whole_and_streamed(records_run):
    with start_server(records_run, "examples/openai_api.py") as (server, _):
        create = partial(
            openai.OpenAI(base_url=f"{server.base_url}/v1", api_key="x").chat.completions.create, model="x"
        )
        messages = [dict(role="user", content=[dict(type="text", text="green")])]
        whole = create(messages=messages, temperature=0, logprobs=False)
        chunks = [chunk.choices[0] for chunk in create(messages=messages, temperature=0, stream=True)]
        cut = create(messages=messages, temperature=0, max_completion_tokens=2).choices[0]
        with pytest.raises(openai.BadRequestError, match="ends a turn"):
            create(messages=[dict(role="user", content="red␞")])
    assert whole.choices[0].message.content == "".join(chunk.delta.content for chunk in chunks) == "two\n2"
    assert whole.choices[0].finish_reason == chunks[-1].finish_reason == "stop" and chunks[0].delta.role == "assistant"
    assert (whole.object, cut.message.content, cut.finish_reason) == ("chat.completion", "tw", "length")


@pytest.mark.parametrize(
    "messages, cause",
    [([{"role": "user", "content": "O"}], "not trained on chats"), ([], "messages"), ([1], "messages")],
)
def test_a_chat_that_cannot_be_answered_gets_the_cause(openai_client, messages, cause):
    response = openai_client.post("/v1/chat/completions", json=dict(messages=messages))
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


# ==== examples/finetune.py and evaluate.py ============================================================================
def find_numbers(text):
    return [float(number) for number in re.findall(r"\d+\.\d+", text)]


def test_extending_the_vocabulary_leaves_the_old_logits_unchanged():
    model = randomize_weights(build_model())
    expected = model(make_ids(2, 8))
    loaded = LanguageModel(model, TOKENIZER)
    loaded.extend_vocabulary("\t好O", seed=1)
    assert loaded.tokenizer.vocabulary == [*TOKENIZER.vocabulary, "\t", "好"]
    assert_close(model(make_ids(2, 8))[..., :V], expected, 1e-6)


@both_presets
def test_finetune_writes_an_ordinary_run_that_starts_from_the_checkpoint(preset):
    run_train("--preset", preset)
    Path("chinese.txt").write_text(CHINESE, "utf-8")
    flags = ["--data=chinese.txt", "--out=tuned", "--device=cpu"]
    assert not run_main(finetune.main, *flags, "--steps=2", "--lr=0")[0]
    name = "blocks.0.mlp.0.weight"
    assert torch.equal(load_weights("tuned/best.pt")[name], load_weights("out/best.pt")[name])
    assert not run_resume("--out=tuned", "--steps=60", "--lr=0.02", "--eval-every=60", "--weight-decay=0")
    assert read_log("tuned")[-1]["val_loss"] < read_log("tuned")[0]["val_loss"] - 1
    assert set(generate_text("tuned", "O春眠不觉晓，处处", temperature=0)) <= set(CHINESE)
    before = snapshot_files()
    for flag, cause in {"--n-layer=3 --out=new": "n_layer", "--out=out": "--checkpoint", "": "holds a run"}.items():
        assert cause in run_main(finetune.main, *flags, *flag.split())[0] and snapshot_files() == before


@pytest.mark.parametrize("block_size", [8, 128, 256, 1024])
def test_finetune_defaults_to_a_lower_learning_rate_and_at_most_its_limit_of_epochs(block_size):
    Path("input.txt").write_text(CORPUS[:30_000], "utf-8")
    gpt.save("model.pt", build_model(block_size=block_size), TOKENIZER)
    with patch("gpt.train", side_effect=KeyboardInterrupt) as train:
        run_main(finetune.main, "--checkpoint=model.pt", "--data=input.txt", "--out=tuned")
    config = train.call_args.args[0].config
    assert config.lr == pytest.approx(0.005)
    assert 2.1 < config.steps * config.batch_size * config.block_size / 27_000 <= 2.2


@pytest.mark.parametrize("length", [1, 2, 8, 9, 10, 17, 3000])
def test_evaluate_scores_every_character_once(checkpoint, length):
    model, tokenizer = gpt.load(checkpoint)
    ids = tokenizer.encode(ENGLISH[:length]).long()
    windows = [torch.cat([torch.tensor([0]), ids[:1]]), *(ids[start : start + 9] for start in range(0, length - 1, 8))]
    total = sum(F.cross_entropy(model(window[None, :-1])[0], window[1:], reduction="sum").item() for window in windows)
    Path("text.txt").write_text(f"你{ENGLISH[:length]}你好", "utf-8")
    report = json.loads(run_main(evaluate.main, "--checkpoint", checkpoint, "--data=text.txt", "--json")[1])
    assert report.pop("unknown") == {"你": 2, "好": 1}
    nats = total / length
    expected = dict(nats_per_char=nats, bits_per_char=nats / math.log(2), perplexity=math.exp(nats))
    assert report == pytest.approx(expected | dict(scored_characters=length, unknown_characters=3), rel=1e-4)


def test_evaluate_on_the_validation_text_agrees_with_the_log():
    run_train("--steps=40", "--eval-every=40")
    Path("validation.txt").write_text(ENGLISH[5400:], "utf-8")
    stdout = run_main(evaluate.main, "--data=validation.txt")[1]
    assert find_numbers(stdout)[0] == pytest.approx(read_log()[-1]["val_loss"], abs=0.02)
    Path("validation.txt").write_text("好", "utf-8")
    assert "no character" in run_main(evaluate.main, "--data=validation.txt")[0]


# ==== examples/batch.py ===============================================================================================
def run_batch(checkpoint, *flags):
    directories = ["--input-dir=prompts", "--output-dir=results", "--checkpoint", checkpoint]
    return run_main(batch.main, *directories, "--seed=1", "--max-new-tokens=9", "--batch-size=2", *flags)


@pytest.fixture
def prompts():
    Path("prompts").mkdir()
    for index in range(5):
        Path(f"prompts/{index}.txt").write_text(ENGLISH[: 3 * index])


def assert_results_are_current(checkpoint, seed=1):
    for path in Path("prompts").iterdir():
        text = generate_text(checkpoint, path.read_text(), seed=seed, max_new_tokens=9)
        assert Path("results", path.name).read_text() == path.read_text() + text


def test_batch_continues_after_a_bad_prompt_and_then_does_only_what_is_missing(checkpoint, prompts):
    Path("prompts/bad.txt").write_text("你好", "utf-8")
    assert "some prompts failed" in run_batch(checkpoint)[0]
    assert [entry["file"] for entry in read_log("results") if "你好" in entry.get("error", "")] == ["bad.txt"]
    Path("prompts/bad.txt").write_text("O")
    Path("results/3.txt").unlink()
    assert "2 written, 0 failed, 4 skipped" in run_batch(checkpoint)[2]
    assert_results_are_current(checkpoint)


def test_batch_redoes_a_result_after_its_prompt_flags_or_checkpoint_changed(checkpoint, prompts):
    shutil.copy(checkpoint, "model.pt")
    run_batch("model.pt")
    Path("prompts/1.txt").write_text("O")
    assert "1 written, 0 failed, 4 skipped" in run_batch("model.pt")[2]
    assert "5 written" in run_batch("model.pt", "--seed=2")[2]
    gpt.save("model.pt", build_model(), TOKENIZER)
    assert "5 written" in run_batch("model.pt", "--seed=2")[2]
    assert_results_are_current("model.pt", seed=2)


def test_batch_never_replaces_a_result_that_was_edited(checkpoint, prompts):
    run_batch(checkpoint)
    Path("results/2.txt").write_text("my edit")
    assert "5 skipped" in run_batch(checkpoint)[2]
    assert "4 written, 1 failed" in run_batch(checkpoint, "--seed=2")[2]
    assert Path("results/2.txt").read_text() == "my edit"


def test_batch_cuts_a_result_before_a_stop_string(checkpoint, prompts):
    flags = dict(seed=1, max_new_tokens=200, temperature=99, top_k=0)
    run_batch(checkpoint, "--max-new-tokens=200", "--temperature=99", "--top-k=0", "--stop", r"\n")
    text = generate_text(checkpoint, ENGLISH[:6], **flags)
    assert Path("results/2.txt").read_text() == ENGLISH[:6] + text[: text.index("\n")]


@seeded
@given(strategies.lists(strategies.text("ab", max_size=3)), strategies.text("ab", min_size=1, max_size=4))
def test_a_stop_string_is_found_however_the_text_is_divided(pieces, stop):
    stop_filter = decoding.StopFilter([stop])
    assert "".join(map(stop_filter.feed, pieces)) + stop_filter.pending == "".join(pieces).partition(stop)[0]


def test_batch_retries_each_prompt_alone_when_a_batch_fails(checkpoint, prompts):
    with patch("gpt.stream", wraps=gpt.stream, side_effect=[RuntimeError("out of memory"), *[DEFAULT] * 4]):
        assert not run_batch(checkpoint)[0]
    assert [entry["tries"] for entry in read_log("results")] == [2, 2, 1, 1, 1]
    assert_results_are_current(checkpoint)


def test_batch_overwrites_neither_the_prompts_nor_a_file_that_it_did_not_write(checkpoint, prompts):
    assert "--output-dir" in run_batch(checkpoint, "--output-dir=prompts/../prompts")[0]
    Path("results").mkdir()
    Path("results/1.txt").write_text("notes")
    assert "4 written, 1 failed" in run_batch(checkpoint)[2] and Path("results/1.txt").read_text() == "notes"


# ==== examples/visualize.py, lora.py, gqa.py and moe.py ===============================================================
def test_attention_map_rows_sum_to_one_and_are_zero_above_the_diagonal():
    maps = visualize.compute_attention_maps(randomize_weights(build_model()), make_ids(8))
    assert maps.shape == (2, 2, 8, 8) and not maps.triu(1).any() and maps[..., 7, :].std() > 0.05
    assert_close(maps.sum(-1), torch.ones(2, 2, 8))


def test_visualize_lists_the_layers_and_plots_any_label():
    Path("input.txt").write_text(ENGLISH + "$\\", "utf-8")
    run_train()
    stdout = run_main(visualize.main, "--prompt", "$\\a$\nO", "--plot=inside.png")[1]
    assert re.search(r"blocks.1.attention.qkv +\(1, 5, 48\) +768 +0\.\d+", stdout)
    assert Path("inside.png").read_bytes().startswith(b"\x89PNG")


def test_merged_lora_weights_give_the_adapted_logits_and_the_frozen_ones_did_not_change():
    model = randomize_weights(build_model(muon=False, lr=0.02, weight_decay=0.5))
    ids = make_ids(2, 8)
    frozen = [(parameter, parameter.clone()) for parameter in model.parameters()]
    before = model(ids)
    adapters.add_adapters(model, rank=2)
    assert torch.equal(model(ids), before)
    gpt.train(model, TOKENIZER, ENGLISH)
    adapted = model(ids)
    assert all(torch.equal(*pair) for pair in frozen) and not torch.allclose(adapted, before)
    assert_close(models.load("out/last.pt").model(ids), adapted)


def test_lora_learns_new_characters_and_reports_the_saved_models_loss():
    run_train("--out=base")
    Path("chinese.txt").write_text(CHINESE, "utf-8")
    stdout = run_main(lora.main, "--checkpoint=base", "--data=chinese.txt", "--steps=120", "--out=adapted")[1]
    before, after = find_losses(stdout)
    model, tokenizer = gpt.load("adapted")
    assert after == pytest.approx(gpt.evaluate(model, tokenizer.encode(CHINESE[936:])), abs=1e-3)
    assert after < 2 < before


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_gqa_equals_the_plain_model_with_each_groups_keys_and_values_repeated(groups):
    grouped = randomize_weights(gqa.group_heads(build_model(n_head=4), groups))
    weights = grouped.state_dict()
    for name in [name for name in weights if "qkv" in name]:
        heads = weights[name].split(4)  # D = 4 rows for each of: 4 queries, then `groups` keys, then `groups` values
        keys = [heads[4 + head * groups // 4] for head in range(4)]
        values = [heads[4 + groups + head * groups // 4] for head in range(4)]
        weights[name] = torch.cat([*heads[:4], *keys, *values])
    plain = build_model(n_head=4).eval()
    plain.load_state_dict(weights)
    assert_close(grouped(make_ids(2, 8)), plain(make_ids(2, 8)))
    assert gqa.measure_cache_bytes(grouped) == gqa.measure_cache_bytes(plain) * groups / 4


def test_a_mixture_of_experts_is_the_gate_weighted_sum_of_the_top_experts():
    layer = randomize_weights(moe.add_experts(build_model(), 4, 2)[0])
    x = torch.randn(1, 6, 16)
    for token, output in zip(x[0], layer(x)[0], strict=True):
        gates = apply_softmax(layer.router(token).tolist())
        top_experts = sorted(range(4), key=gates.__getitem__)[2:]
        assert_close(output, sum(gates[index] * layer.experts[index](token) for index in top_experts))


def test_load_balancing_gives_an_unused_expert_its_fraction():
    layer = moe.add_experts(build_model(), 2, 1)[0]
    x = torch.randn(8, 8, 16) + 2
    layer.router.weight.data[0] += 0.03
    layer(x)
    assert layer.load.min() / layer.load.sum() < 0.05
    for _ in range(150):
        layer(x)
    assert layer.load.min() / layer.load.sum() > 0.4


@pytest.mark.parametrize(
    "modify", [partial(gqa.group_heads, groups=2), partial(moe.add_experts, expert_count=4, top_k=2)]
)
def test_a_modified_model_samples_from_its_cache_and_gpt_refuses_its_checkpoint(modify):
    model = build_model(n_head=4)
    modify(model)
    assert_close(compute_cached_logits(randomize_weights(model), make_ids(2, 8)), model(make_ids(2, 8)))
    gpt.save("modified.pt", model, TOKENIZER)
    assert "other layers" in run_main(run_gpt, "sample", "--checkpoint=modified.pt")[0]


@pytest.mark.parametrize(
    "script, pattern",
    [
        (bpe, r"characters: (\S+) nats.*subwords: (\S+) nats"),
        (gqa, r"plain: loss (\S+), cache 512 KiB.*grouped: loss (\S+), cache 256 KiB"),
        (moe, r"plain: loss (\S+),.*experts: loss (\S+),.*block 3 load:(?: \d+%){4}"),
    ],
    ids=["bpe", "gqa", "moe"],
)
def test_each_comparison_reports_the_losses_of_two_different_trained_models(script, pattern):
    with patch("gpt.train", wraps=gpt.train) as train:
        stdout = run_main(script.main, "--data=input.txt", "--steps=8")[1]
    losses = [float(loss) for loss in re.search(pattern, stdout, re.S).groups()]
    for loss, call in zip(losses, train.call_args_list, strict=True):
        model, tokenizer, _ = call.args
        val_ids = tokenizer.encode(ENGLISH[5400:])
        assert loss == pytest.approx(gpt.evaluate(model, val_ids) * len(val_ids) / 600, abs=0.02)
        assert loss < math.log(V) - 0.3
    assert len({common.count_parameters(call.args[0]) for call in train.call_args_list}) == 2
    assert not Path("out").exists()


def test_lora_with_no_checkpoint_trains_a_model_and_adapts_it_to_upper_case():
    with patch("common.CORPUS", Path("input.txt")):
        stdout = run_main(lora.main, "--steps=8")[1]
    before, after = find_losses(stdout)
    assert after < before and len(list(Path().glob("out-lora-*/best.pt"))) == 1 and not Path("out").exists()
