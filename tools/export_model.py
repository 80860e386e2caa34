#!/usr/bin/env python3
"""Exports a Hugging Face causal language model for `tessera train --model FILE.pt2`.

It checks the export against Python, in training and in evaluation. If the model's code differs
between the two by more than dropout, it writes a second file, for --eval-model.

It needs: pip install torch transformers
"""

from __future__ import annotations

import argparse
import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
import transformers  # type: ignore[import-not-found, unused-ignore]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The export sees the first shape of tokens, and the checks see the others.
EXAMPLE, CHECKS = (3, 12), ((2, 20), (1, 7))
ARGUMENTS = {"use_cache": False}
# The operators' arguments that tessera turns off in evaluation.
MODE_ARGUMENTS = {"train": False, "training": False, "use_input_stats": False, "dropout_p": 0.0}


class Refusal(Exception):
    """A model that cannot be used. The message names the cause and the remedy."""


def load(name: str, dtype: Any, dropout: bool) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        for key, value in config.to_dict().items():
            if not dropout and "drop" in key and isinstance(value, float):
                setattr(config, key, 0.0)
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise Refusal(f"transformers cannot load '{name}' as a causal model: {error}") from error
    if report["missing_keys"]:
        missing = min(report["missing_keys"])
        raise Refusal(f"'{name}' lacks the weight {missing}; give the folder of a whole model")
    return model


@contextlib.contextmanager
def without_causal_masks() -> Iterator[None]:
    """In an export, transformers always builds a mask, which rules out FlashAttention."""
    masks = transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    usual = masks["sdpa"]

    def mask(**given: Any) -> Any:
        is_plain = given["attention_mask"] is None and given.get("local_size") is None
        return None if is_plain and not given.get("use_vmap") else usual(**given)

    masks["sdpa"] = mask
    try:
        yield
    finally:
        del masks["sdpa"]


def tokens_for(model: Any, shape: tuple[int, int]) -> Any:
    return torch.randint(model.get_input_embeddings().num_embeddings, shape)


def export(model: Any) -> Any:
    tokens, shapes = tokens_for(model, EXAMPLE), torch.export.ShapesCollection()
    shapes[tokens] = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    try:
        with without_causal_masks():
            program = torch.export.export(model, (tokens,), ARGUMENTS, dynamic_shapes=shapes)
    except Exception as error:
        cause = str(error).strip().split("\n")[0]
        raise Refusal(
            f"torch.export cannot follow this model's code: {cause}; export a model without "
            "branches on its data"
        ) from error
    for _, node in nodes_of(program.graph_module):
        if hasattr(node.target, "_schema") and node.target.namespace not in ("aten", "prims"):
            raise Refusal(
                f"this model calls {node.target}, which only Python has; for a mixture of experts, "
                "pass --dtype bf16"
            )
        node.meta.pop("stack_trace", None)  # Most of the graph's bytes, with this machine's paths.
    return program


def nodes_of(root: Any) -> Iterator[tuple[Any, Any]]:
    for module in root.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from ((module, node) for node in module.graph.nodes)


@contextlib.contextmanager
def as_in_evaluation(runnable: Any) -> Iterator[bool]:
    """What tessera's eval() does to it. Yields False if tessera would refuse to."""
    before, is_deterministic = [], True
    for _, node in nodes_of(runnable):
        if not hasattr(node.target, "_schema"):
            continue
        before.append((node, node.args, node.kwargs))
        names = [argument.name for argument in node.target._schema.arguments]
        for index, name in enumerate(names):
            if name in MODE_ARGUMENTS and index < len(node.args):
                node.update_arg(index, MODE_ARGUMENTS[name])
            elif name in MODE_ARGUMENTS and name in node.kwargs:
                node.update_kwarg(name, MODE_ARGUMENTS[name])
        if torch.Tag.nondeterministic_seeded in node.target.tags:
            is_deterministic &= not MODE_ARGUMENTS.keys().isdisjoint(names)
    modules = {module for module, _ in nodes_of(runnable)}
    for module in modules:
        module.recompile()
    yield is_deterministic
    for node, arguments, keywords in before:
        node.args, node.kwargs = arguments, keywords
    for module in modules:
        module.recompile()


def results_of(runnable: Any, model: Any, tokens: Any) -> dict[str, Any]:
    """The logits and, in training, the norm of each gradient. Both use the same weights."""
    results = {}
    names = {weight: name for name, weight in model.named_parameters() if weight.requires_grad}

    def keep_norm(weight: Any) -> None:
        results[f"the gradient of {names[weight]}"], weight.grad = weight.grad.float().norm(), None

    with torch.random.fork_rng(), torch.set_grad_enabled(model.training):
        logits = runnable(tokens, **ARGUMENTS)[0].float()
    results["the logits"] = logits.detach()
    if model.training:
        hooks = [weight.register_post_accumulate_grad_hook(keep_norm) for weight in names]
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
        for hook in hooks:
            hook.remove()
    return results


def difference(model: Any, runnable: Any) -> str | None:
    """What the export computes otherwise than `model` does in its present mode."""
    tolerance = max(1e-4, 8 * torch.finfo(model.dtype).eps)
    for shape in CHECKS:
        tokens = tokens_for(model, shape)
        ours, theirs = results_of(runnable, model, tokens), results_of(model, model, tokens)
        # Some gradients, such as that of the keys' bias, are nothing but rounding noise.
        noise = 1e-2 * max((norm for norm in theirs.values() if norm.dim() == 0), default=0)
        for what, expected in theirs.items():
            margin = tolerance * (expected.norm() + noise)
            if what not in ours or not (ours[what] - expected).norm() <= margin:
                return what
    return None


def changes_buffers(model: Any, runnable: Any) -> bool:
    before = [buffer._version for buffer in runnable.buffers()]
    with torch.no_grad():
        runnable(tokens_for(model, EXAMPLE), **ARGUMENTS)
    return before != [buffer._version for buffer in runnable.buffers()]


def require_same(model: Any, runnable: Any) -> None:
    if what := difference(model, runnable):
        mode = "training" if model.training else "evaluation"
        raise Refusal(
            f"in {mode}, the export differs from Python in {what}; tessera cannot train it"
        )


def save(program: Any, output: Path, source: Path) -> None:
    """A failure leaves an older file as it was. The file is private if that or the source is."""
    others = (output, source, *source.glob("*.safetensors"), *source.glob("*.bin"))
    is_public = all(path.stat().st_mode & stat.S_IROTH for path in others if path.exists())
    partial = output.with_name(f"{output.stem}.{os.getpid()}.partial.pt2")
    try:
        partial.touch(0o666 if is_public else 0o600, exist_ok=False)
        torch.export.save(program, partial)
        partial.replace(output)
    finally:
        partial.unlink(missing_ok=True)


def run(options: argparse.Namespace) -> str:
    """Returns the flags for `tessera train`."""
    output, second = options.output, options.output.with_suffix(".eval.pt2")
    model = load(options.model, DTYPES[options.dtype], dropout=not options.no_dropout)
    program = export(model.train())
    runnable = program.module()
    require_same(model, runnable)
    with as_in_evaluation(runnable) as is_deterministic:
        serves_both = not difference(model.eval(), runnable)
    programs, flags = {output: program}, f"--model {output}"
    if not serves_both:
        programs[second] = export(model.eval())
        require_same(model, programs[second].module())
        flags += f" --eval-model {second}"
    elif not is_deterministic or changes_buffers(model, runnable):
        flags += f" --eval-model {output}"  # This tells tessera that evaluation does so too.
    output.parent.mkdir(parents=True, exist_ok=True)
    for path, each in programs.items():
        save(each, path, Path(options.model))
    return flags if options.dtype == "fp32" else f"{flags} --set {options.dtype}.enabled=true"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", required=True, help="the model's folder, or its name on the hub")
    add("--output", required=True, type=Path, help="the .pt2 file to write")
    add("--dtype", choices=DTYPES, default="fp32", help="of the weights in training; fp32")
    add("--no-dropout", action="store_true", help="turn the model's dropout off")
    options = parser.parse_args()
    if options.output.suffix != ".pt2" or options.output.is_dir():
        parser.error("--output must be a file whose name ends in .pt2")
    try:
        flags = run(options)
    except (Refusal, OSError) as error:
        print(f"export_model: {error}", file=sys.stderr)
        return 2 if isinstance(error, Refusal) else 1
    print(f"The export agrees with Python in training and evaluation. Train it with {flags}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
