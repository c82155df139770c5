"""What a job can ask of any kind of model. This class serves characters and subwords, and pretrained.py extends it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import nn

import adapters
import decoding
import gpt
import records

ARCHITECTURE = ("n_layer", "n_head", "n_embd", "block_size", "rotary", "token_shift", "qk_norm", "relu")


@dataclass
class LanguageModel:
    """A model with its tokenizer."""

    model: gpt.GPT
    tokenizer: Any
    fixed_settings: ClassVar[tuple[str, ...]] = ARCHITECTURE  # which fine-tuning cannot change

    def load_weights(self, checkpoint: dict) -> Self:
        gpt.load_weights(self.model, adapters.merge_weights(checkpoint["weights"]))
        return self

    def move_to(self, device: str) -> Self:
        self.model.to(gpt.get_device(device)).eval()
        return self

    def stream(self, prompts: list[str], settings: list[gpt.Sampling]) -> Iterator[dict[int, str | None]]:
        """A source, as serve.create_app takes it."""
        predictor = decoding.Predictor(self.model, len(self.tokenizer.vocabulary))
        return decoding.stream_text(predictor, self.tokenizer, prompts, settings)

    def generate(self, prompts: list[str], settings: list[gpt.Sampling]) -> list[str]:
        texts = [""] * len(prompts)
        for output in self.stream(prompts, settings):
            for row, text in output.items():
                texts[row] += text or ""
        return texts

    def format_chat(self, messages: list[dict[str, str]], add_reply_prompt: bool = False) -> str:
        return records.format_chat(messages, add_reply_prompt)

    def get_chat_stops(self) -> list[str]:
        """Return the stop strings that end a reply."""
        is_known = not self.find_unknown_characters(records.END_OF_TURN)
        gpt.require(is_known, "this model was not trained on chats: see examples/prepare.py")
        return [records.END_OF_TURN]

    def get_window_size(self) -> int:
        """Return the number of tokens that scoring reads at once."""
        return self.model.config.block_size

    def find_unknown_characters(self, text: str) -> set[str]:
        return set(text) - self.tokenizer.token_to_id.keys()

    def extend_vocabulary(self, text: str, seed: int) -> None:
        """Append the text's new characters. The old tokens keep their ids and embeddings, and so their logits."""
        new_characters = sorted(set(text) - set(self.tokenizer.vocabulary))
        self.tokenizer = type(self.tokenizer)(self.tokenizer.vocabulary + new_characters)

        # A new embedding near the mean gets an average logit, so it takes little probability from the old tokens.
        old = self.model.tokens.weight.detach()
        noise = torch.randn(len(new_characters), old.size(1), generator=torch.Generator().manual_seed(seed))
        new = old.mean(0) + 0.1 * old.std() * noise
        self.model.tokens = nn.Embedding.from_pretrained(torch.cat([old, new]), freeze=False)

    def configure_finetuning(self, text: str, use_lora: bool, **flags: Any) -> gpt.Config:
        """The shape is the model's, and the rest is fitted to the text. A trained model needs smaller steps."""
        architecture = {name: getattr(self.model.config, name) for name in ARCHITECTURE}
        defaults = dict(muon=False, lr=0.01, weight_decay=0.0) if use_lora else dict(muon=self.model.config.muon)
        config = gpt.configure(text, **architecture | defaults | flags)
        return gpt.configure(text, **dict(lr=config.lr / 3) | architecture | defaults | flags)

    def save_settings(self, directory: Path) -> None:
        """Write what loading needs besides a checkpoint, which here is nothing."""

    def save(self, directory: Path) -> None:
        gpt.save(directory / "best.pt", self.model, self.tokenizer)
