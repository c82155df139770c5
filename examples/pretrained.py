"""Read and write transformers' files. transformers supplies the weights and the tokenizer, and gpt.GPT runs them."""

import json
import math
import re
from array import array
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

import common
import decoding
import gpt
from language_model import ARCHITECTURE, LanguageModel

# A byte-level vocabulary writes a visible byte as itself, and the others as U+0100 onward.
INVISIBLE_BYTES = [*range(33), *range(127, 161), 173]
CHARACTER_TO_BYTE = dict(enumerate(INVISIBLE_BYTES, 256))

# The library needs 100 bytes for each character, so a long text goes to it in chunks that end between tokens.
CHUNK = re.compile(r"(?s).{100000}.*?\S(?=[ \n])|.+")

# A model that was trained here has no special tokens.
SETTINGS_FROM_SCRATCH = dict(bos_token_id=None, eos_token_id=None, tie_word_embeddings=True, dtype="float32")


def import_transformers() -> Any:
    """It is an optional dependency, and takes seconds to import."""
    try:
        import transformers
    except ImportError as error:
        raise ValueError('this needs transformers: pip install -e ".[gpt2]"') from error
    transformers.logging.disable_progress_bar()
    return transformers


def is_utf8(token: str) -> bool:
    content = token.encode("latin-1")
    return content.decode(errors="ignore").encode() == content


class ByteTokenizer(gpt.Tokenizer):
    """Its tokens are sequences of bytes, and can end inside a character, so decode gives a character for each byte."""

    is_byte_level = True

    def __init__(self, backend: Any, end_ids: list[int]) -> None:
        self.backend = backend
        tokens = backend.convert_ids_to_tokens(range(len(backend)))
        self.vocabulary = [token.translate(CHARACTER_TO_BYTE) for token in tokens]
        for index, token in backend.added_tokens_decoder.items():
            self.vocabulary[index] = token.content.encode().decode("latin-1")

        self.end_tokens = {self.vocabulary[index] for index in end_ids}
        partial_ids = {index for index, token in enumerate(self.vocabulary) if not is_utf8(token)}
        self.non_text_ids = partial_ids | set(backend.all_special_ids)

        # Some tokenizers start every text with a token. An empty text needs one in any case.
        self.start_ids = backend.encode("")[:1]
        self.empty_ids = self.start_ids or [backend.bos_token_id or backend.eos_token_id or 0]

    def escape(self, text: str) -> str:
        """Put a boundary into the name of each special token, so that a user's text is encoded as text."""
        text = gpt.normalize(text)
        for token in self.backend.added_tokens_decoder.values():
            if token.special:
                text = text.replace(token.content, token.content[0] + decoding.TOKEN_BOUNDARY + token.content[1:])
        return text

    def encode(self, text: str) -> Tensor:
        text.encode()  # raises ValueError for a lone surrogate
        parts = gpt.normalize(text).split(decoding.TOKEN_BOUNDARY)
        chunks = (chunk for part in parts for chunk in CHUNK.findall(part))
        ids = array("i")
        for chunk in chunks:
            ids.extend(self.backend.encode(chunk, add_special_tokens=False, verbose=False))
        if ids[:1].tolist() != self.start_ids:
            ids = array("i", self.start_ids) + ids
        return torch.frombuffer(ids or array("i", self.empty_ids), dtype=torch.int32)


@dataclass
class PretrainedModel(LanguageModel):
    """A subclass for each architecture builds its layers, and names its weights."""

    settings: Any  # transformers' config
    model_type: ClassVar[str]
    fixed_settings = tuple(name for name in ARCHITECTURE if name != "block_size")

    @staticmethod
    def find_required_settings(settings: Any) -> dict[str, Any]:
        """Return the value that each setting must have, for the model to compute what transformers does."""
        raise NotImplementedError

    @staticmethod
    def build_model(settings: Any) -> gpt.GPT:
        raise NotImplementedError

    @staticmethod
    def get_weight_views(model: gpt.GPT) -> dict[str, Tensor]:
        """Map transformers' name for each weight to a view of our parameter, for copying in either direction."""
        raise NotImplementedError

    def format_chat(self, messages: list[dict[str, str]], add_reply_prompt: bool = False) -> str:
        """Use the model's own template, if it has one."""
        from jinja2 import TemplateError

        backend = self.tokenizer.backend
        messages = [{key: self.tokenizer.escape(value) for key, value in message.items()} for message in messages]
        if not backend.chat_template:
            return super().format_chat(messages, add_reply_prompt)
        try:
            text = backend.apply_chat_template(messages, tokenize=False, add_generation_prompt=add_reply_prompt)
        except TemplateError as error:
            raise ValueError(f"the model's chat template refuses these messages: {error}") from None
        return text + decoding.TOKEN_BOUNDARY if add_reply_prompt else text  # so that its end is not healed

    def get_chat_stops(self) -> list[str]:
        """A template's reply has an end token. Without one, a model tends to go on to the user's next turn."""
        return [] if self.tokenizer.backend.chat_template else [*super().get_chat_stops(), "\nuser:"]

    def get_window_size(self) -> int:
        return min(self.model.config.block_size, 1024)  # attention's time grows with the square of this

    def find_unknown_characters(self, text: str) -> set[str]:
        return set()

    def extend_vocabulary(self, text: str, seed: int) -> None:
        """Bytes spell any character."""

    def configure_finetuning(self, text: str, use_lora: bool, **flags: Any) -> gpt.Config:
        """Short windows keep a step affordable. The saved model keeps its whole context."""
        settings: dict = dict(steps=100, batch_size=4, lr=2e-3 if use_lora else 2e-4, weight_decay=0.0) | flags
        settings["block_size"] = min(flags.get("block_size", 128), self.model.config.block_size)
        settings.setdefault("eval_every", max(math.ceil(settings["steps"] / 4), 5))  # a save can take a gigabyte
        return replace(self.model.config, **settings)

    def save_settings(self, directory: Path) -> None:
        self.settings.save_pretrained(directory)
        self.tokenizer.backend.save_pretrained(directory)

    def save(self, directory: Path) -> None:
        write_weights(directory, self.get_weight_views(self.model))


def write_weights(directory: Path, weights: dict[str, Tensor]) -> None:
    from safetensors.torch import save

    tensors = {name: weight.cpu().clone(memory_format=torch.contiguous_format) for name, weight in weights.items()}
    gpt.write_atomically(directory / "model.safetensors", save(tensors, {"format": "pt"}))


def is_pretrained(name: str | Path) -> bool:
    """Is it a transformers directory, a checkpoint in one, or a hub name?"""
    path = Path(name)
    directory = common.get_run_directory(path)
    if not directory.exists():
        return len(path.parts) == 2 and not path.parent.exists() and path.suffix != ".pt"
    if not (directory / "config.json").exists() or not any(directory.glob("tokenizer*.json")):
        return False

    # --overwrite leaves those files beside the checkpoint of another model. Loading reports a missing or damaged one.
    with suppress(Exception):
        checkpoint = torch.load(path if path.is_file() else path / "best.pt", "cpu", weights_only=True, mmap=True)
        settings = json.loads((directory / "config.json").read_bytes())
        return len(checkpoint["weights"]["tokens.weight"]) == settings["vocab_size"]
    return True


def load(name: str | Path, device: str, kinds: list[type[PretrainedModel]]) -> LanguageModel:
    transformers = import_transformers()
    path = Path(name)
    source = str(path.parent if path.is_file() else name)

    settings = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    supported = {kind.model_type: kind for kind in kinds}
    model_type = settings.model_type
    gpt.require(model_type in supported, f"{name} has model_type {model_type}, not {' or '.join(supported)}")
    kind = supported[model_type]
    required = dict(tie_word_embeddings=True, quantization_config=None) | kind.find_required_settings(settings)
    for setting, expected in required.items():
        actual = getattr(settings, setting, None)
        gpt.require(actual == expected, f"{name} has {setting} {actual}, and only {expected} is implemented")
    settings.dtype = torch.float32

    # On the meta device, the model gets no random weights, which would take seconds to draw.
    with torch.device("meta"):
        model = kind.build_model(settings)
    rope_base = getattr(settings, "rope_parameters", {}).get("rope_theta", 10_000)
    model.to_empty(device="cpu").frequencies.copy_(gpt.compute_rope_frequencies(model.config, rope_base))
    loaded = kind(model, read_tokenizer(source, settings), settings)

    # A fine-tuning run's checkpoint is never older than its model.safetensors.
    if path.is_file() or (path / "best.pt").exists():
        loaded.load_weights(gpt.read_checkpoint(path))
    else:
        read_weights(source, kind.get_weight_views(model))
    return loaded.move_to(device)


def read_tokenizer(source: str, settings: Any) -> ByteTokenizer:
    backend = import_transformers().AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    decoder = type(getattr(getattr(backend, "backend_tokenizer", None), "decoder", None)).__name__
    gpt.require(decoder == "ByteLevel", f"the tokenizer of {source} is not byte-level: its decoder is {decoder}")
    gpt.require(len(backend) <= settings.vocab_size, f"{source} has more tokens than its vocab_size")

    end_ids = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
    return ByteTokenizer(backend, [index for index in [*end_ids, backend.eos_token_id] if index in range(len(backend))])


def read_weights(source: str, views: dict[str, Tensor]) -> None:
    model_class = import_transformers().AutoModelForCausalLM
    reference, report = model_class.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    gpt.require(not report["missing_keys"], f"{source} lacks the weights {sorted(report['missing_keys'])}")
    for name, view in views.items():
        view.copy_(reference.get_parameter(name).data)
