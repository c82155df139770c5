"""LoRA: freeze a trained model, and adapt it to another text through a few low-rank matrices. See adapters.py.

    python examples/lora.py --checkpoint out --data other.txt

With no flags it trains a model, then adapts it to upper case. The adapters are merged into an ordinary model, in a new
directory that it names.
"""

import tempfile
from pathlib import Path
from typing import Any

import common
import gpt
import models
import tuning
from language_model import LanguageModel

DEMONSTRATION_STEPS = 300


def train_base_model(out: Path, steps: int) -> str:
    corpus = gpt.read_text(common.CORPUS)
    tokenizer = gpt.Tokenizer(corpus)
    model = common.build_model(corpus, tokenizer, steps)
    gpt.train(model, tokenizer, corpus)
    LanguageModel(model, tokenizer).save(out)
    return str(out)


def run_lora(checkpoint: str | None, lora_rank: int | None, **flags: Any) -> None:
    if flags.get("resume"):
        return tuning.finetune(models.load, "", lora_rank, **flags)

    if "out" not in flags:
        flags["out"] = tempfile.mkdtemp(prefix="out-lora-", dir=".")
    out = Path(flags["out"])
    tuning.check_output_directory(out, flags.get("overwrite", False))
    if not flags["data"]:
        out.mkdir(parents=True, exist_ok=True)
        flags["data"] = [out / "upper-case.txt"]
        flags["data"][0].write_text(gpt.read_text(common.CORPUS)[-300_000:].upper(), "utf-8")

    with tempfile.TemporaryDirectory() as directory:
        if not checkpoint:
            checkpoint = train_base_model(Path(directory), flags.setdefault("steps", DEMONSTRATION_STEPS))
        tuning.finetune(models.load, checkpoint, 4 if lora_rank is None else lora_rank, **flags)


def main() -> None:
    parser = common.build_parser(__doc__, run_lora)
    tuning.add_flags(parser)
    parser.add_argument("--rank", dest="lora_rank", type=int, help="the rank of each adapter [4]")
    common.add_model_flag(parser, None)
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
