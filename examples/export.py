"""Hand a model to transformers, or to llama.cpp.

python examples/export.py --checkpoint out-llama --format transformers --out llama-transformers
python examples/export.py --checkpoint out-llama --format gguf --out llama.gguf
"""

import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import common
import gpt
import models
import pretrained
from pretrained import PretrainedModel

EMBEDDINGS = "model.embed_tokens.weight"

# llama.cpp knows each way of cutting a text into words by a name.
PRE_TOKENIZER_NAMES = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}


def escape_for_oniguruma(text: str) -> str:
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)


def convert_tokenizer(tokenizer: Any) -> Any:
    """Express our tokenizer in the tokenizers library: regular expressions cut out tokens, and a table gives ids."""
    from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers
    from tokenizers.models import WordLevel

    # Its regular expressions disagree with Python's on what \w and \s are, so spell those out.
    characters = "".join(token for token in tokenizer.vocabulary if len(token) == 1) + " _"
    patterns = []
    if word_pattern := getattr(tokenizer, "word_pattern", None):
        spell_out = {name: escape_for_oniguruma("".join(re.findall(name, characters))) for name in (r"\w", r"\s")}
        patterns.append(re.sub(r"\\[ws]", lambda match: spell_out[match[0]], word_pattern.pattern))

    # The first alternative that matches wins, so the longest tokens come first.
    subwords = sorted((token for token in tokenizer.vocabulary if len(token) > 1), key=len, reverse=True)
    patterns.append("|".join([*map(escape_for_oniguruma, subwords), r"[\s\S]"]))

    ids = {token: index for index, token in enumerate(tokenizer.vocabulary)}
    variants = {variant: tokenizer.vocabulary[i] for variant, i in tokenizer.token_to_id.items() if variant not in ids}
    replacements = [normalizers.Replace("\ufeff", ""), normalizers.Replace(Regex("\r\n?"), "\n")]
    replacements += [normalizers.Replace(variant, known) for variant, known in variants.items()]
    backend = Tokenizer(WordLevel(ids))
    backend.normalizer = normalizers.Sequence([*replacements, normalizers.NFC()])
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(p), "isolated") for p in patterns])
    backend.decoder = decoders.Fuse()
    return pretrained.import_transformers().PreTrainedTokenizerFast(tokenizer_object=backend)


def write_transformers(loaded: PretrainedModel, path: Path) -> None:
    backend = getattr(loaded.tokenizer, "backend", None) or convert_tokenizer(loaded.tokenizer)
    backend.save_pretrained(path)
    loaded.settings.save_pretrained(path)
    loaded.save(path)


def add_longest_match_tokenizer(writer: Any, vocabulary: list[str], embeddings: Tensor) -> Tensor:
    """llama.cpp's `rwkv` tokenizer takes the longest token again and again, as ours does. Return the embeddings."""
    # It loops forever on an unknown character whose first byte starts a known one, unless that byte is a token too.
    # With the mean embedding, such a token has the mean logit, and so is never the likeliest.
    tokens = [token.encode() for token in vocabulary]
    first_bytes = sorted({token[:1] for token in tokens} - set(tokens))
    writer.add_tokenizer_model("rwkv")
    writer.add_token_list(["".join(rf"\x{byte:02x}" for byte in token) for token in tokens + first_bytes])
    return torch.cat([embeddings, embeddings.mean(0).expand(len(first_bytes), -1)])


def add_byte_level_tokenizer(writer: Any, backend: Any, vocab_size: int) -> None:
    from gguf import TokenType

    description = json.loads(backend.backend_tokenizer.to_str())
    pre_tokenizer = description["pre_tokenizer"]
    steps = tuple(step["type"] for step in pre_tokenizer.get("pretokenizers", [pre_tokenizer]))
    advice = "use --format transformers, and then llama.cpp's convert_hf_to_gguf.py"
    gpt.require(steps in PRE_TOKENIZER_NAMES, f"the pre-tokenizer {steps} is not implemented: {advice}")

    tokens = backend.convert_ids_to_tokens(range(len(backend)))
    types = [TokenType.NORMAL] * len(tokens) + [TokenType.UNUSED] * (vocab_size - len(tokens))
    for index, token in backend.added_tokens_decoder.items():
        types[index] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(PRE_TOKENIZER_NAMES[steps])
    writer.add_token_list(tokens + [f"[PAD{index}]" for index in range(len(tokens), vocab_size)])
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in description["model"]["merges"]])
    writer.add_add_bos_token(bool(backend.encode("")))
    if backend.bos_token_id is not None:
        writer.add_bos_token_id(backend.bos_token_id)
    if backend.eos_token_id is not None:
        writer.add_eos_token_id(backend.eos_token_id)
    if backend.chat_template:
        writer.add_chat_template(backend.chat_template)


def interleave_pairs(weight: Tensor, D: int) -> Tensor:
    """Our RoPE pairs a head's channels i and i + D / 2, and llama.cpp's pairs 2i and 2i + 1."""
    return weight.unflatten(0, (-1, 2, D // 2)).transpose(1, 2).flatten(0, 2)


def write_gguf(loaded: PretrainedModel, path: Path) -> None:
    gpt.require(loaded.model_type == "llama", "--format gguf takes a Llama: see `examples/llama.py train`")
    try:
        import gguf
    except ImportError as error:
        raise ValueError('--format gguf needs the gguf package: pip install -e ".[export]"') from error

    settings = loaded.settings
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(settings.num_hidden_layers)
    writer.add_context_length(settings.max_position_embeddings)
    writer.add_embedding_length(settings.hidden_size)
    writer.add_feed_forward_length(settings.intermediate_size)
    writer.add_head_count(settings.num_attention_heads)
    writer.add_head_count_kv(settings.num_key_value_heads)
    writer.add_layer_norm_rms_eps(settings.rms_norm_eps)
    writer.add_rope_freq_base(settings.rope_parameters["rope_theta"])

    weights = loaded.get_weight_views(loaded.model)
    if hasattr(loaded.tokenizer, "backend"):
        add_byte_level_tokenizer(writer, loaded.tokenizer.backend, settings.vocab_size)
    else:
        weights[EMBEDDINGS] = add_longest_match_tokenizer(writer, loaded.tokenizer.vocabulary, weights[EMBEDDINGS])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, settings.num_hidden_layers)
    for name, weight in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = interleave_pairs(weight, settings.head_dim)
        writer.add_tensor(str(names.get_name(name, try_suffixes=[".weight"])), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


WRITERS = {"transformers": write_transformers, "gguf": write_gguf}


def run_export(checkpoint: str, format: str, out: Path) -> None:
    gpt.require(not os.path.lexists(out), f"--out {out} already exists")
    loaded = models.convert_for_export(models.load(checkpoint))

    # The result gets its name only once it is whole.
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as directory:
        WRITERS[format](loaded, Path(directory, out.name))
        gpt.require(not os.path.lexists(out), f"--out {out} already exists")
        Path(directory, out.name).rename(out)
    print(f"Wrote {out}")


def main() -> None:
    parser = common.build_parser(__doc__, run_export)
    common.add_model_flag(parser)
    parser.add_argument("--format", choices=WRITERS, required=True)
    parser.add_argument("--out", type=Path, required=True, help="a new directory, or for gguf a new file")
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
