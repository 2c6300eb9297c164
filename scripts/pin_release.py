"""Store small runs of a release, finished and interrupted, which every later version must load and resume.

    PYTHONPATH=RELEASE_CHECKOUT python scripts/pin_release.py tests/release/stored/release-VERSION

The runs are made by whichever koja is imported, so this file uses only the command line and the public API. They are
trained in a copy of `tests/release/stored/project/`, which holds a user's code, configs and data. The new folder gets
the runs, the backbones and the starter that they need, and `runs.yaml`, which records each run's command and answers.
`tests/release/test_released_runs.py` finds the folder by its name.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import signal
import sys
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch.optim.optimizer import register_optimizer_step_post_hook

import koja
from koja.cli import main as koja_main
from koja.testing import Process

PROJECT = Path(__file__).resolve().parent.parent / "tests" / "release" / "stored" / "project"
WORKSHOP = Path("/tmp/koja-release")
"""Runs record absolute paths, so they are made in a folder whose name says nothing of the machine or its user."""
TRUSTED = "points_project,spirals,pytorch_lightning"
LEFT_OUT = ("report.html", "train.log", ".lock", "samples", "__pycache__")

Question = dict[str, Any]
"""Either {"command": [...]}, in which RUN stands for the run, or {"method": NAME, "arguments": [...]}, a call on
what `koja.load` returns. With "tensor": true the arguments become tensors. "tolerance" is for the answer's numbers."""


@dataclass
class Case:
    """One config, to be stored as a finished run and as one or more interrupted runs."""

    arguments: list[str]
    """What follows `koja train`."""
    stops: dict[str, int]
    """For each interrupted copy, its name and the number of optimiser steps after which it gets SIGTERM."""
    questions: list[Question] = field(default_factory=list)
    earlier_budget: str | None = None
    """If set, the run first finishes under this smaller budget, and is then trained on."""


def words(*lines: str) -> list[str]:
    return " ".join(lines).split()


def command(line: str) -> Question:
    return {"command": line.split()}


def autoencoder_sizes(prefix: str, sizes: str) -> str:
    return " ".join(f"{prefix}network.{language}.{size}" for language in ("ko", "ja") for size in sizes.split())


# A run validates only at its end, unless its case says otherwise, since each better validation keeps a checkpoint.
COMMON = words("threads=1 checkpoint.keep=1 validation.every_ticks=100000 logger.every_ticks=1")
NAMES = "data.path=tables data.held_out_share=0.2 data.batch_size=8 data.micro_batch_size=4"
STAGE1 = "stage1.max_ticks=96 stage1.data.batch_size=16 stage1.data.micro_batch_size=8"
SMALL_MLP = "width=6 latent_width=4"
SMALL_TRANSFORMER = "width=6 heads=1 latent_width=4 latent_vectors=2 encoder_layers=1 decoder_layers=1"
SMALL_BRIDGE = "model.network.bridge.width=6 model.network.bridge.memory_cells=8"
DIFFUSER = words("experiment=names_tiny", NAMES, STAGE1, autoencoder_sizes("stage1.model.", SMALL_MLP), SMALL_BRIDGE)
TRANSLATE = {"method": "translate", "arguments": [["김민준", "이서희", "さとう まこ", "かとう ゆな"], [25, 35, 25, 35]]}
UD = "experiment=ud_tiny max_ticks=36 data.max_validation_sentences=2 data.micro_batch_size=3"
SPEECH = "data.batch_size=4 data.micro_batch_size=2 data.max_validation_clips=2 data.ngram_order=3 max_ticks=24"
GAN = words(
    "experiment=gan_tiny data.images_per_stage={8:16,16:32} data.batch_size=8 data.micro_batch_size=4",
    "data.validation_images=4 model.network.latent_size=4 model.network.max_channels=4",
)
DRAW = {"method": "sample", "arguments": [1], "tolerance": 1}
POINTS = "--config-dir conf model=classifier data.path=points max_ticks=64 validation.every_ticks=16"
CLASSIFY = {"method": "forward", "arguments": [[[0.5, -0.25, 1.0], [-1.0, 0.0, 0.25]]], "tensor": True}
STARTER = "--config-dir spirals/conf data=spirals model.width=8 max_ticks=384"
RECONSTRUCT = [
    {"method": "ko.reconstruct", "arguments": [["김민준", "이서희"], [25, 35]]},
    {"method": "ja.reconstruct", "arguments": [["さとう まこ", "かとう ゆな"], [25, 35]]},
]
AUTOENCODER = words("experiment=names_tiny data=stage1", NAMES, autoencoder_sizes("model.", SMALL_MLP), "max_ticks=64")

CASES = {
    "autoencoder": Case(AUTOENCODER, {"interrupted": 5}, RECONSTRUCT),
    "diffuser": Case(
        [*DIFFUSER, "max_ticks=48"],
        {"in-stage-1": 3, "in-stage-2": 12},
        [TRANSLATE, command("translate RUN 김민준 --age 25 --seed 1")],
    ),
    "names-reference": Case(
        words(
            f"experiment=names_reference {NAMES} {STAGE1} max_ticks=48 model.lr=0.01 stage1.model.lr=0.01",
            autoencoder_sizes("stage1.model.", SMALL_TRANSFORMER),
            *(f"model.network.bridge.{size}" for size in words("width=6 heads=1 layers=1 sampling_steps=2")),
        ),
        {"interrupted": 12},
        [TRANSLATE],
    ),
    "borrowed-stage-1": Case(
        words("experiment=names_tiny stage1.run=runs/autoencoder/finished max_ticks=48", NAMES, SMALL_BRIDGE),
        {"interrupted": 3},
        [TRANSLATE],
    ),
    "raised-budget": Case(AUTOENCODER, {"interrupted": 2}, RECONSTRUCT, earlier_budget="max_ticks=24"),
    "ud-biaffine": Case(
        words(UD, "model.backbone=backbones/bert model.network.character_width=8 model.network.word_width=12"),
        {"interrupted": 3},
        [command("parse RUN sentences.txt")],
    ),
    "ud-embeds": Case(
        words(UD, "model=ud_embeds model.backbone=backbones/gpt2"),
        {"interrupted": 3},
        [command("parse RUN sentences.txt")],
    ),
    "ctc": Case(
        words(
            f"experiment=speech_tiny {SPEECH} data.mel_bands=20 model.network.channels=2 model.network.width=8",
            "model.network.letter_bonus=4",  # so that a barely trained model writes something
            "+callbacks.statistics={_target_:koja.hooks.ActivationStatistics,layers:[network.head]}",
        ),
        {"interrupted": 3},
        [command("transcribe RUN clip.wav")],
    ),
    "wav2vec2": Case(
        words(
            f"experiment=speech_wav2vec2 {SPEECH} data.backbone=backbones/wav2vec2",
            "model.network.frozen_layers=1 model.network.beam=2 model.lr=0.01",
        ),
        {"interrupted": 3},
        [command("transcribe RUN clip.wav")],
    ),
    # A GAN's step is two optimiser steps, so these two stop after three steps, while 16 px is fading in.
    "progan": Case([*GAN, "model.network.conditional=true", "model.loss.r1_every=2"], {"interrupted": 6}, [DRAW]),
    "progan-wgan-gp": Case([*GAN, "gan_loss=wgan_gp"], {"interrupted": 6}, [DRAW]),
    "sae": Case(
        words(
            "experiment=sae_tiny data.path=corpus.txt data.unit=line data.backbone=backbones/gpt2 max_ticks=192",
            "data.held_out_share=0.2 data.batch_size=32 data.micro_batch_size=16 model.network.latents=16",
            "model.dead_after_tokens=32 model.auxiliary_k=2",
        ),
        {"interrupted": 3},
        [
            command("features RUN --count 2 --examples 1 --json"),
            command("steer RUN The --feature 1 --strength 3 --tokens 8"),
        ],
    ),
    "from-datasets": Case(
        words(POINTS, "data=from_datasets +callbacks.ema._target_=pytorch_lightning.callbacks.EMAWeightAveraging"),
        {"interrupted": 4},
        [CLASSIFY, command("evaluate RUN --data points --json")],
    ),
    "from-data-module": Case(
        words(POINTS, "data=from_data_module bitwise=true"),
        {"interrupted": 5},
        [CLASSIFY, command("evaluate RUN --data points --json")],
    ),
    "starter": Case(
        words(STARTER, "validation.every_ticks=96"),
        {"interrupted": 5},
        [{**CLASSIFY, "arguments": [[[0.5, -0.25], [-1.0, 1.5]]]}, command("evaluate RUN --json")],
    ),
}

# Each sweep stops when its first job has finished and its second is half done.
SWEEPS = {
    "grid": Case(
        ["-m", *DIFFUSER, "max_ticks=32", "model.lr=0.01,0.02", "sweep.share_stage1=true"], {"interrupted": 17}
    ),
    "search": Case(words("-m", STARTER, "model.lr=interval(0.01,0.05) sweep.trials=3"), {"interrupted": 12}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="the folder to make")
    destination = parser.parse_args().folder.absolute()
    for folder in (destination, WORKSHOP):
        if folder.exists():
            sys.exit(f"{folder} exists already.")
    print(f"Pinning koja {koja.__version__}, from {Path(koja.__file__).parent}.")
    shutil.copytree(PROJECT, WORKSHOP)
    os.chdir(WORKSHOP)  # Python imports from the current folder, which may be a checkout of another version.
    os.environ.update(KOJA_CACHE=str(WORKSHOP / "cache"), KOJA_TRUST=TRUSTED, HF_HUB_OFFLINE="1")
    try:
        write_backbones(Path("backbones"))
        write_clip(Path("clip.wav"))
        run_koja("new", "spirals")
        sys.path += [str(WORKSHOP), str(WORKSHOP / "spirals")]
        records = {
            "trusted": TRUSTED,
            "runs": {name: store(case, Path("runs", name), "run_dir") for name, case in CASES.items()},
            "sweeps": {name: store(case, Path("sweeps", name), "hydra.sweep.dir") for name, case in SWEEPS.items()},
        }
        text = yaml.safe_dump(records, default_flow_style=None, sort_keys=False, allow_unicode=True, width=116)
        Path("runs.yaml").write_text(text, encoding="utf-8")
        for name in ("backbones", "spirals", "runs", "sweeps"):
            shutil.copytree(name, destination / name, ignore=shutil.ignore_patterns(*LEFT_OUT))
        for name in ("clip.wav", "runs.yaml"):
            shutil.copyfile(name, destination / name)
    finally:
        shutil.rmtree(WORKSHOP)  # or a test could pass by reading the paths that the runs record


def store(case: Case, folder: Path, folder_key: str) -> dict[str, Any]:
    """Train the finished and the interrupted copies of a case into `folder`, and return their entry in `runs.yaml`."""
    print(folder, flush=True)
    # Every copy is trained in the same place and then moved, so that files which they share have the same bytes.
    place = Path("outputs", folder.name)
    folder.mkdir(parents=True)
    train = ["train", *COMMON, *case.arguments, f"{folder_key}={place}"]
    for name, steps in {"finished": None, **case.stops}.items():
        if case.earlier_budget is not None:
            run_koja(*train, case.earlier_budget)
        run_koja(*train, stop_after=steps)
        place.rename(folder / name)
    return {
        "arguments": " ".join([*COMMON, *case.arguments]),
        "interrupted": list(case.stops),
        "questions": [{**question, "answer": ask(question, folder / "finished")} for question in case.questions],
    }


def ask(question: Question, run: Path) -> Any:
    """Return a run's answer as plain JSON values. The tests ask in the same way."""
    if "command" in question:
        printed = run_koja(*(run if word == "RUN" else word for word in question["command"]))
        return json.loads(printed) if "--json" in question["command"] else printed.splitlines()
    arguments = map(torch.tensor, question["arguments"]) if question.get("tensor") else question["arguments"]
    answer = attrgetter(question["method"])(koja.load(run))(*arguments)
    return answer.tolist() if isinstance(answer, torch.Tensor) else answer


def run_koja(*arguments: object, stop_after: int | None = None) -> str:
    """Run a command in a process, and return its standard output. `stop_after` counts optimiser steps."""
    entry = koja_main if stop_after is None else partial(run_until_stopped, steps=stop_after)
    with Process(arguments, main=entry) as process:
        result = process.wait()
    if result.code != (0 if stop_after is None else 128 + signal.SIGTERM):
        raise RuntimeError(f"`koja {' '.join(process.arguments)}` exited with {result.code}:\n{result.stderr}")
    return result.stdout


def run_until_stopped(arguments: list[str], steps: int) -> int:
    """Run koja, and send it SIGTERM from within an optimiser step. One from outside would land at a random step."""
    steps_taken = multiprocessing.get_context("fork").Value("i", 0)  # shared with a sweep's jobs, which are forked

    def count_step(*_: object) -> None:
        steps_taken.value += 1
        if steps_taken.value == steps:
            os.killpg(os.getpgrp(), signal.SIGTERM)  # `Process` gave this command a process group of its own

    register_optimizer_step_post_hook(count_step)
    return koja_main(arguments)


def write_backbones(folder: Path) -> None:
    """Write tiny random Transformers models. They are stored, because a resumed run refuses other frozen weights."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    transformers.logging.disable_progress_bar()
    end = "<|endoftext|>"
    tokens = [end, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    by_bytes = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    by_bytes.pre_tokenizer, by_bytes.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=by_bytes, bos_token=end, eos_token=end)
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "initializer_range": 0.3}
    text = {"vocab_size": len(tokens), "bos_token_id": 0, "eos_token_id": 0, "num_hidden_layers": 1, **sizes}
    sound = {"conv_dim": [4] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, **sizes}
    configs: dict[str, dict[str, Any]] = {
        "bert": {"intermediate_size": 8, "max_position_embeddings": 128, **text},
        "gpt2": {"n_inner": 8, "n_positions": 256, **text},
        "wav2vec2": {"intermediate_size": 8, "num_hidden_layers": 2, **sound},
    }
    torch.manual_seed(0)
    for name, settings in configs.items():
        kind = transformers.AutoModelForCausalLM if name == "gpt2" else transformers.AutoModel
        kind.from_config(transformers.AutoConfig.for_model(name, **settings)).save_pretrained(folder / name)
        if name != "wav2vec2":
            tokenizer.save_pretrained(folder / name)


def write_clip(path: Path) -> None:
    """Write half a second of a rising tone, for the speech models to transcribe."""
    import soundfile

    rate = 8000
    seconds = np.arange(rate // 2) / rate
    soundfile.write(path, 0.3 * np.sin(2 * np.pi * (200 + 3000 * seconds) * seconds), rate)


if __name__ == "__main__":
    main()
