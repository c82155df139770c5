"""Run OpenAI's pretrained GPT-2 in gpt.GPT, with gpt.py's cache, sampler and training loop.

    python examples/gpt2.py sample --prompt "The meaning of life is"
    python examples/gpt2.py finetune --data input.txt --out out-gpt2
    python examples/gpt2.py serve --model out-gpt2

transformers supplies only the weights and the tokenizer: `pip install -e ".[gpt2]"`.
"""

import argparse
import codecs
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import common
import gpt
import lora
import serve

END_OF_TEXT = "<|endoftext|>"
MODULE_NAMES = {"tokens": "wte", "positions": "wpe", "norm": "ln_f"}  # ours to transformers'
BLOCK_MODULE_NAMES = {"norm1": "ln_1", "attention.qkv": "attn.c_attn", "attention.out": "attn.c_proj"}
BLOCK_MODULE_NAMES |= {"norm2": "ln_2", "mlp.0": "mlp.c_fc", "mlp.2": "mlp.c_proj"}
REQUIRED_SETTINGS = dict(model_type="gpt2", activation_function="gelu_new", tie_word_embeddings=True)
REQUIRED_SETTINGS |= dict(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, layer_norm_epsilon=1e-5)
# GPT-2's tokens are bytes. Its vocabulary writes a visible byte as itself, and the others as U+0100 onward.
INVISIBLE_BYTES = [*range(33), *range(127, 161), 173]
CHARACTER_TO_BYTE = dict(enumerate(INVISIBLE_BYTES, 256))


class GPT2Tokenizer(gpt.Tokenizer):
    """decode returns one character for each byte, since a token can end inside a character."""

    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained
        tokens = pretrained.convert_ids_to_tokens(range(len(pretrained)))
        self.vocabulary = [token.translate(CHARACTER_TO_BYTE) for token in tokens]

    def encode(self, text: str) -> Tensor:
        text.encode()  # raises ValueError for a lone surrogate
        # The library needs 100 bytes for each character, so a long text goes in chunks that end between tokens.
        chunks = re.findall(r"(?s).{100000}.*?\S\n(?=\S)|.+", gpt.normalize(text)) or [END_OF_TEXT]
        ids = (self.pretrained.encode(chunk, add_special_tokens=False, verbose=False) for chunk in chunks)
        return torch.cat([torch.tensor(chunk_ids, dtype=torch.int32) for chunk_ids in ids])


def read_pretrained(name: str) -> tuple[Any, GPT2Tokenizer]:
    try:
        import transformers
    except ImportError as error:
        raise ValueError('gpt2.py needs transformers: pip install -e ".[gpt2]"') from error
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name)
    for setting, value in REQUIRED_SETTINGS.items():
        gpt.require(getattr(config, setting) == value, f"--model {name} is not GPT-2: its {setting} is not {value}")
    gpt.require(config.n_inner in (None, 4 * config.n_embd), f"--model {name} is not GPT-2: its n_inner differs")
    pretrained = transformers.GPT2LMHeadModel.from_pretrained(name, dtype=torch.float32)
    return pretrained, GPT2Tokenizer(transformers.AutoTokenizer.from_pretrained(name))


def pair_parameters(model: gpt.GPT, pretrained: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each of our parameters with a view of its counterpart. transformers stores Linear weights transposed."""
    names = dict(MODULE_NAMES)
    for index in range(model.config.n_layer):
        names |= {f"blocks.{index}.{ours}": f"h.{index}.{theirs}" for ours, theirs in BLOCK_MODULE_NAMES.items()}
    for our_name, their_name in names.items():
        module = model.get_submodule(our_name)
        for name, parameter in module.named_parameters():
            counterpart = pretrained.transformer.get_parameter(f"{their_name}.{name}").data
            yield parameter.data, counterpart.t() if isinstance(module, nn.Linear) else counterpart


def convert_model(pretrained: Any) -> gpt.GPT:
    """GPT-2 is the classic GPT, with biases and the tanh approximation of GELU."""
    sizes = pretrained.config
    config = gpt.Config(n_layer=sizes.n_layer, n_head=sizes.n_head, n_embd=sizes.n_embd, block_size=sizes.n_positions)
    model = gpt.GPT(config, sizes.vocab_size)
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.LayerNorm):
            module.bias = nn.Parameter(torch.empty(len(module.weight)))
        if isinstance(module, nn.GELU):
            module.approximate = "tanh"
    for parameter, counterpart in pair_parameters(model, pretrained):
        parameter.copy_(counterpart)
    return model.eval()


def load_for_sampling(name: str, device: str = "cpu") -> tuple[gpt.GPT, GPT2Tokenizer]:
    pretrained, tokenizer = read_pretrained(name)
    model = convert_model(pretrained).to(gpt.get_device(device))
    # Sampling reads only the last position's logits. With 50,257 tokens, the others would take gigabytes.
    model.norm.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:])
    return model, tokenizer


def stream_text(
    model: gpt.GPT, tokenizer: GPT2Tokenizer, prompts: list[str], settings: list[gpt.Sampling]
) -> Iterator[dict[int, str | None]]:
    """Like gpt.stream, but a character appears only once all its bytes have, and END_OF_TEXT ends a row with None."""
    decoders = {row: codecs.getincrementaldecoder("utf-8")("ignore") for row in range(len(prompts))}
    for output in gpt.stream(model, tokenizer, prompts, settings):
        texts: dict[int, str | None] = {}
        for row in output.keys() & decoders.keys():
            if output[row] == END_OF_TEXT:
                texts[row] = None
                del decoders[row]
            else:
                texts[row] = decoders[row].decode(output[row].encode("latin-1"))
        yield texts
        if not decoders:
            break


def load_source(checkpoint: str, device: str = "auto") -> partial:
    return partial(stream_text, *load_for_sampling(checkpoint, device))


def run_sample(checkpoint: str, device: str, **flags: Any) -> None:
    gpt.print_samples(load_source(checkpoint, device), **flags)


def run_finetune(checkpoint: str, data: Path, encoding: str, out: Path, lora_rank: int | None, **flags: Any) -> None:
    gpt.require(not out.exists(), f"--out {out} already exists: name a new directory")
    text = gpt.read_text(data, encoding)
    pretrained, tokenizer = read_pretrained(checkpoint)
    model = convert_model(pretrained)
    if flags["lr"] is None:
        flags["lr"] = 2e-3 if lora_rank else 2e-4
    block_size = flags["block_size"] = min(flags["block_size"], model.config.block_size)
    model.config = replace(model.config, eval_every=flags["steps"], weight_decay=0.0, out="", **flags)
    val_text = gpt.split_text(text)[1]
    val_ids = tokenizer.encode(val_text)
    gpt.require(len(val_ids) > block_size // 4, f"{data} is too short for --block-size {block_size}")
    torch.manual_seed(model.config.seed)
    if lora_rank is not None:
        lora.add_adapters(model, lora_rank)
    out.mkdir(parents=True)  # claims the directory, and fails before training if it cannot be written
    try:
        loss_before = gpt.evaluate(model.to(gpt.get_device(model.config.device)), val_ids)
        loss_after = gpt.train(model, tokenizer, text)[-1]["val_loss"] * len(val_text) / len(val_ids)
    except BaseException:
        out.rmdir()
        raise
    lora.merge_adapters(model.cpu())
    for parameter, counterpart in pair_parameters(model, pretrained):
        counterpart.copy_(parameter)
    pretrained.save_pretrained(out)
    tokenizer.pretrained.save_pretrained(out)
    print(f"validation loss in nats per token: {loss_before:.3f} before, {loss_after:.3f} after")
    print(f'python examples/gpt2.py sample --model "{out}"')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("sample", help="continue a prompt")
    command.set_defaults(run=run_sample)
    gpt.add_flags(command, gpt.Sampling())
    command.add_argument("--prompt", default="", help="the text to continue")
    command.add_argument("--num-samples", type=int, default=1)
    command.add_argument("--device", default="auto")

    command = commands.add_parser("finetune", help="train further on a text")
    command.set_defaults(run=run_finetune)
    common.add_data_flags(command, required=True)
    command.add_argument("--out", type=Path, required=True, help="a new directory for the model")
    command.add_argument("--steps", type=int, default=100, help="weight updates (100)")
    command.add_argument("--lora-rank", type=int, help="train only adapters of this rank, which takes less memory")
    command.add_argument("--batch-size", type=int, default=4, help="windows in a step (4)")
    command.add_argument("--block-size", type=int, default=128, help="tokens in a window (128)")
    command.add_argument("--lr", type=float, help="the peak learning rate (0.0002, or 0.002 with LoRA)")
    command.add_argument("--device", default="auto")

    serve.add_flags(commands.add_parser("serve", help="serve over HTTP"), partial(serve.run_server, load=load_source))

    for command in commands.choices.values():
        command.add_argument("--model", dest="checkpoint", metavar="MODEL", help="a hub name, or a directory")
        command.set_defaults(checkpoint="openai-community/gpt2")
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
