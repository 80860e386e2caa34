"""make_exports.py FOLDER: writes the files that exported_test loads, with the build's PyTorch."""

import shutil
import sys
import warnings
from pathlib import Path

import small_models as models
import torch
from oracle import record_run
from torch.export import Dim

BATCH, BOTH = {0: Dim.DYNAMIC}, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
SIGNALS = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC}, BATCH)


def signals(batch, time, dtype=torch.float32):
    return torch.randn(batch, 2, time, dtype=dtype), torch.randn(batch, 1, dtype=dtype)


def tokens(batch, time):
    return (torch.randint(models.VOCAB, (batch, time)),)


def export(name, model, example, shapes=None, keywords=None, decompose=False, strict=False):
    program = torch.export.export(model, example, keywords, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program.run_decompositions({}) if decompose else program, FOLDER / name)


def seeded(kind, *arguments):
    torch.manual_seed(0)
    return kind(*arguments)


def trained(name, model, new_batch, shapes, in_both_modes=False, **options):
    if in_both_modes:
        export(f"{name}.eval.pt2", model.eval(), new_batch(3, 7), shapes, **options)
    export(f"{name}.pt2", model.train(), new_batch(3, 7), shapes, **options)
    record_run(FOLDER / f"{name}.pt2", model, new_batch)


def write_runs():
    trained("convolutional", seeded(models.Convolutional), signals, SIGNALS)
    trained("strict", seeded(models.Redundant), signals, SIGNALS, strict=True)
    wide = seeded(models.Convolutional).double()
    trained("fp64", wide, lambda *sizes: signals(*sizes, torch.float64), SIGNALS)
    trained("language_loss", seeded(models.LanguageLoss), tokens, (BOTH,))
    trained("branching", seeded(models.Branching), signals, SIGNALS, in_both_modes=True)
    scripted = seeded(models.Recurrent)
    torch.jit.script(scripted).save(FOLDER / "scripted.pt")
    record_run(FOLDER / "scripted.pt", scripted, signals)


def write_others():
    time = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC(min=4, max=64)}
    export("language.pt2", seeded(models.Language, 0.0), tokens(3, 7), (time,))
    export("language_bf16.pt2", seeded(models.Language, 0.0).bfloat16(), tokens(3, 7), (time,))
    export("frozen_mode.pt2", seeded(models.Convolutional).eval(), signals(3, 7), SIGNALS)
    export("wide.pt2", seeded(models.Wide), (torch.randn(3, 300),), (BATCH,))
    export("decomposed.pt2", seeded(models.Convolutional), signals(3, 7), decompose=True)
    export("rounding.pt2", models.Rounding(2, 2), (torch.randn(2),))
    export("rounding_strict.pt2", models.Rounding(2, 2), (torch.randn(2),), strict=True)
    export("reversing.pt2", models.Reversing(2, 2), (torch.randn(2),))
    for kind in models.DropPath, models.Averaging:
        traced = torch.jit.trace(kind(), (torch.randn(2),), check_trace=False)
        traced.save(FOLDER / f"{kind.__name__}.pt")
    export("foreign.pt2", models.Foreign(), (torch.randn(2),))
    export("meta.pt2", torch.nn.Linear(2, 2, device="meta"), (torch.randn(2, device="meta"),))
    count = Dim("count", max=100)
    example = (torch.ones(3), torch.ones(6)), 0.5
    shapes = {"pair": ({0: count}, {0: 2 * count}), "scale": None, "named": {"x": None}}
    export("nested.pt2", models.Nested(), example, shapes, {"named": {"x": torch.ones(2)}})
    for name, training in ("traced_training.pt", True), ("traced_evaluation.pt", False):
        model = seeded(models.Convolutional).train(training)
        torch.jit.trace(model, signals(3, 7), check_trace=False).save(FOLDER / name)
    torch.save(torch.nn.Linear(2, 2).state_dict(), FOLDER / "pickled.pt")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    FOLDER = Path(sys.argv[1])
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    write_runs()
    write_others()
    (FOLDER / "complete").touch()
