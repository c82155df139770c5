"""Load any kind of model, from a run's directory, a checkpoint, a transformers directory or a hub name.

python examples/models.py sample --checkpoint out-bpe --prompt "Romeo"      # also serve and finetune
"""

from pathlib import Path

import bpe
import commands
import gpt
import gpt2
import pretrained
import serve
from language_model import LanguageModel


def load(name: str | Path, device: str = "cpu") -> LanguageModel:
    if pretrained.is_pretrained(name):
        return pretrained.load(name, device, [gpt2.GPT2])
    return bpe.load(name, device)


def main() -> None:
    gpt.run_command(commands.build_parser(__doc__, load, serve.CHECKPOINT)[0])


if __name__ == "__main__":
    main()
