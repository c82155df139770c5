"""Measure the figures in docs/benchmarks.md. Run one at a time, on an otherwise idle machine.

    python examples/benchmark.py train --data FILE --seeds 3 [--script examples/bpe.py] [flags of gpt.py train]
    python examples/benchmark.py grid --data FILE [flags of gpt.py train]
    python examples/benchmark.py ablation|startup|kills --data FILE
    python examples/benchmark.py sample|serve|soak|batch --checkpoint out/best.pt

It needs Linux or macOS, and writes only to a temporary directory.
"""

import argparse
import contextlib
import json
import math
import operator
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.client import HTTPConnection
from itertools import accumulate, product
from pathlib import Path
from typing import Any

import torch

import common
import gpt

ROOT = Path(__file__).resolve().parent.parent
ABLATION_SECONDS = 25
ABLATION: list[dict[str, Any]] = [
    dict(preset="textbook"),
    dict(precision="auto"),
    dict(lr=0.003),
    dict(rotary=True),
    dict(n_head=2, block_size=128, batch_size=16),
    dict(muon=True, lr=0.015, weight_decay=0.15),
    dict(token_shift=True),
    dict(qk_norm=True),
    dict(relu=True, eps=1e-4),
]
type Options = argparse.Namespace


def start_script(script: str, *flags: object) -> subprocess.Popen[bytes]:
    command = [sys.executable, str(ROOT / script), *map(str, flags)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def measure_script(script: str, *flags: object) -> tuple[float, float]:
    """Return the seconds and the peak megabytes of a whole process."""
    start_time = time.perf_counter()
    process = start_script(script, *flags)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, process.args)
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.perf_counter() - start_time, megabytes


def time_call(function: Callable[..., object], *arguments: object) -> float:
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def run_training(script: str, data: Path, *flags: object) -> tuple[float, list[dict]]:
    seconds, _ = measure_script(script, "train", "--data", data, "--overwrite", *flags)
    return seconds, [json.loads(line) for line in Path("out/log.jsonl").read_text().splitlines()]


def benchmark_train(options: Options) -> None:
    for seed in range(1, options.seeds + 1):
        seconds, log = run_training(options.script, options.data, "--seed", seed, *options.flags)
        curve = [(round(entry["seconds"], 1), round(entry["val_loss"], 4)) for entry in log]
        print(f"seed {seed}: {min(loss for _, loss in curve)} in {seconds:.1f} s; curve {curve}", flush=True)


def benchmark_ablation(options: Options) -> None:
    """Each variant adds its settings to those before it, and gets the steps that fit in ABLATION_SECONDS."""
    text = gpt.read_text(options.data)
    tokenizer = gpt.Tokenizer(text)
    configs = [gpt.configure(text, **flags, device="cpu", out="") for flags in accumulate(ABLATION, operator.or_)]

    def time_step(config: gpt.Config) -> float:
        model = gpt.GPT(replace(config, steps=8, eval_every=8), len(tokenizer.vocabulary))
        return gpt.train(model, tokenizer, text[:2000])[-1]["seconds"] / 8  # a short text makes evaluation negligible

    # The variants are timed in turns, so that a machine whose speed drifts slows them all alike.
    rounds = [[time_step(config) for config in configs] for _ in range(3)]
    for flags, config, step_times in zip(ABLATION, configs, zip(*rounds, strict=True), strict=True):
        steps = round(ABLATION_SECONDS / statistics.median(step_times))
        model = gpt.GPT(replace(config, steps=steps, eval_every=steps), len(tokenizer.vocabulary))
        loss = gpt.train(model, tokenizer, text)[-1]["val_loss"]
        print(f"{flags}: {loss:.3f} after {steps} steps", flush=True)


def benchmark_grid(options: Options) -> None:
    """Compare the scaling rule's choice with half and twice its steps and weight decay, with and without dropout."""
    flags = vars(gpt.build_parser()[0].parse_args(["train", f"--data={options.data}", *options.flags]))
    del flags["run"]
    text, config = gpt.read_inputs(**flags)
    tokenizer = gpt.Tokenizer(text)

    def measure_loss(step_factor: float, decay_factor: float, dropout: float) -> tuple:
        steps = round(config.steps * step_factor)
        variant = replace(config, steps=steps, weight_decay=config.weight_decay * decay_factor, dropout=dropout, out="")
        variant = replace(variant, eval_every=math.ceil(config.eval_every * step_factor))
        log = gpt.train(gpt.GPT(variant, len(tokenizer.vocabulary)), tokenizer, text)
        return round(min(entry["val_loss"] for entry in log), 3), steps, variant.weight_decay, dropout

    best = min(measure_loss(*point) for point in product((0.5, 2), (0.5, 2), (0, 0.2)))
    print(f"(loss, steps, decay, dropout): the rule {measure_loss(1, 1, config.dropout)}, the grid's best {best}")


def benchmark_startup(options: Options) -> None:
    print(f"--help: {measure_script('gpt.py', '--help')[0]:.1f} s")
    content = options.data.read_bytes()
    for megabytes in (1, 100):
        with open("text.txt", "wb") as file:
            while (remaining_bytes := megabytes * 10**6 - file.tell()) > 0:
                file.write(content[:remaining_bytes].decode(errors="ignore").encode() or b" ")
        seconds, peak = measure_script("gpt.py", "train", "--data=text.txt", "--steps=1", "--overwrite")
        print(f"one step on {megabytes} MB: {seconds:.1f} s, {peak:.0f} MB")
    print(f"sample, one token: {measure_script('gpt.py', 'sample', '--max-new-tokens=1')[0]:.1f} s")


def benchmark_kills(options: Options) -> None:
    flags = ["--steps=60", "--eval-every=1", "--dropout=0.1", "--n-layer=2", "--block-size=16"]
    Path("text.txt").write_text(gpt.read_text(options.data)[:5000], "utf-8")
    log = run_training("gpt.py", Path("text.txt"), *flags)[1]
    expected = gpt.load("out/last.pt")[0].state_dict()
    stopped_count = identical_count = 0
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore Ctrl-C
    for index in range(20):
        process = start_script("gpt.py", "train", "--data=text.txt", f"--out={index}", *flags)
        while not Path(f"{index}/last.pt").exists() and process.poll() is None:
            time.sleep(0.001)
        time.sleep(random.uniform(0, log[-1]["seconds"]))
        process.send_signal([signal.SIGKILL, signal.SIGTERM, signal.SIGINT][index % 3])
        stopped_count += process.wait() != 0
        measure_script("gpt.py", "train", "--resume", f"--out={index}")
        resumed = gpt.load(f"{index}/last.pt")[0].state_dict()
        identical_count += all(torch.equal(expected[name], resumed[name]) for name in expected)
    print(f"of 20 runs, {stopped_count} were stopped before their end, and {identical_count} ended on the same bits")


def benchmark_sample(options: Options) -> None:
    model, tokenizer = gpt.load(options.checkpoint)
    context = model.config.block_size
    for row_count, token_count in ((1, 1000), (1, context - 1), (16, context - 1)):
        arguments = model, tokenizer, [""] * row_count, gpt.Sampling(token_count)
        seconds = statistics.median(time_call(gpt.generate, *arguments) for _ in range(9))
        print(f"{row_count} x {token_count} tokens: {row_count * token_count / seconds:.0f} tokens/s")


def make_prompts(options: Options, count: int, max_length: int) -> list[str]:
    text = gpt.generate(*gpt.load(options.checkpoint), [""], gpt.Sampling(max_length, seed=1))[0]
    return [text[: random.randint(1, max_length)] for _ in range(count)]


def benchmark_batch(options: Options) -> None:
    Path("prompts").mkdir()
    for index, prompt in enumerate(make_prompts(options, 256, 30)):
        Path(f"prompts/{index}.txt").write_text(prompt, "utf-8")
    for batch_size in (64, 1):
        flags = ["--input-dir=prompts", f"--output-dir={batch_size}", "--max-new-tokens=100"]
        flags += [f"--batch-size={batch_size}", f"--checkpoint={options.checkpoint}"]
        print(f"--batch-size {batch_size}: {measure_script('examples/batch.py', *flags)[0]:.1f} s")


class Server:
    """serve.py in its own process, on a free loopback port."""

    def __init__(self, checkpoint: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.process = start_script("serve.py", "--checkpoint", checkpoint, "--port", self.port)
        while self.process.poll() is None:
            with contextlib.suppress(ConnectionError):
                self.send_request("", 1)
                return
            time.sleep(0.1)

    def close(self) -> None:
        self.process.kill()

    def send_request(self, prompt: object, token_count: int, timeout: float = 60) -> int:
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, timeout)) as connection:
            body = json.dumps({"prompt": prompt, "max_new_tokens": token_count})
            connection.request("POST", "/generate", body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            response.read()
            return response.status

    def measure_throughput(self, client_count: int, prompts: list[str]) -> float:
        start_time = time.perf_counter()
        with ThreadPoolExecutor(client_count) as pool:
            statuses = Counter(pool.map(lambda prompt: self.send_request(prompt, 200), prompts))
        return statuses[200] * 200 / (time.perf_counter() - start_time)


def benchmark_serve(options: Options) -> None:
    with contextlib.closing(Server(options.checkpoint)) as server, ThreadPoolExecutor() as pool:
        for max_length in (30, 190):
            prompts = make_prompts(options, 320, max_length)
            one_client = server.measure_throughput(1, prompts[:30])
            many_clients = server.measure_throughput(16, prompts)
            print(f"prompts to {max_length}: 1 client {one_client:.0f}, 16 clients {many_clients:.0f} tokens/s")
        long_request = pool.submit(time_call, server.send_request, "", 4000)
        time.sleep(0.3)
        short_seconds = time_call(server.send_request, "", 20)
        print(f"20 tokens take {short_seconds:.3f} s during 4,000 that take {long_request.result():.2f} s")


def benchmark_soak(options: Options) -> None:
    def send_random_request(prompt: str) -> int | str:
        kind = random.choice(["valid"] * 3 + ["invalid", "abandoned"])
        try:
            if kind == "invalid":
                return server.send_request(random.choice(["\ud800", float("nan"), "O" * 100_001]), 10)
            return server.send_request(prompt, 30) if kind == "valid" else server.send_request(prompt, 4000, 0.05)
        except TimeoutError:
            return "abandoned" if kind == "abandoned" else "stuck"

    with contextlib.closing(Server(options.checkpoint)) as server, ThreadPoolExecutor(16) as pool:
        outcomes: Counter[int | str] = Counter()
        for _ in range(5):
            outcomes.update(pool.map(send_random_request, make_prompts(options, 1000, 30)))
            memory = subprocess.check_output(["ps", "-o", "rss=", "-p", str(server.process.pid)])
            print(f"{outcomes.total()} requests: {dict(outcomes)}, {int(memory) // 1024} MB", flush=True)


def main() -> None:
    benchmarks = {name.removeprefix("benchmark_"): run for name, run in globals().items() if "benchmark_" in name}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--data", type=Path, default=common.CORPUS)
    parser.add_argument("--checkpoint", type=Path, default="out/best.pt")
    parser.add_argument("--script", default="gpt.py", help="the script whose train command is timed")
    parser.add_argument("--seeds", type=int, default=1)
    options, flags = parser.parse_known_args()
    if flags and options.benchmark not in ("train", "grid"):
        parser.error(f"unknown flags: {flags}")
    options.flags = flags
    options.data = options.data.resolve()
    options.checkpoint = options.checkpoint.resolve()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        benchmarks[options.benchmark](options)


if __name__ == "__main__":
    main()
