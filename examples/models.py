"""Load any kind of model, from a run's directory, a checkpoint, a transformers directory or a hub name.

python examples/models.py sample --checkpoint out-bpe --prompt "Romeo"      # also chat, serve and finetune
"""

from pathlib import Path

import bpe
import commands
import gpt
import gpt2
import llama
import pretrained
import serve
from language_model import LanguageModel


def load(name: str | Path, device: str = "cpu") -> LanguageModel:
    if pretrained.is_pretrained(name):
        return pretrained.load(name, device, [gpt2.GPT2, llama.Llama])
    gpt.require(Path(name).exists(), f"no checkpoint at {name}: run `gpt.py train`, or give a hub name as owner/name")
    checkpoint = gpt.read_checkpoint(name)
    restore = llama.restore if llama.is_llama(checkpoint["weights"]) else bpe.restore
    return restore(checkpoint).move_to(device)


def convert_for_export(loaded: LanguageModel) -> pretrained.PretrainedModel:
    """Return the model as one of transformers' architectures."""
    if isinstance(loaded, pretrained.PretrainedModel):
        return loaded
    return (llama.Llama if llama.is_llama(loaded.model.state_dict()) else gpt2.GPT2).convert(loaded)


def main() -> None:
    gpt.run_command(commands.build_parser(__doc__, load, serve.CHECKPOINT)[0])


if __name__ == "__main__":
    main()
