"""From a folder to new pictures, and through kills."""

import json
import shutil
import signal

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from support import assert_same_run, koja, metrics, saved_ticks, summary
from support.pictures import images, noise, write

import koja as library
from koja.recipes.images import album, evaluation
from koja.recipes.images.generator import Generator
from koja.runs import checkpoint_format
from koja.runs.onnx_export import export_onnx

EVERY_STEP = "experiment=gan_tiny", "logger.every_ticks=1", "checkpoint.every_ticks=1", "checkpoint.keep=99"
VARIANT = "gan_loss=wgan_gp", "model.network.conditional=true"
KILLER = """
import os, signal
from pytorch_lightning import Callback

class Kill(Callback):
    def on_train_batch_end(self, trainer, module, outputs, step, index):
        if str(step.tick) == os.environ.get("KILL_AFTER_TICK"):
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="module")
def gan_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("gan") / "run"
    koja("train", *EVERY_STEP, *VARIANT, f"run_dir={run}")
    return run


def album_of(run):
    return {file.name: file.read_bytes() for file in (run / "samples").iterdir()}


def test_the_clock_counts_every_image_once_and_the_stage_is_logged(gan_run):
    rows = [(row["tick"], row["resolution"], row["stage_tick"], row["fade"]) for row in metrics(gan_run)]
    assert rows[:2] == [(12, 8, 12, 0.2), (24, 8, 24, 0.4)]
    assert rows[9:11] == [(120, 8, 120, 1), (126, 16, 6, 6 / 45)]
    assert (rows[-1], len(rows), summary(gan_run)["max_ticks"]) == ((210, 16, 90, 1), 25, 210)
    assert metrics(gan_run)[-1]["val/SWD"] > metrics(gan_run)[-1]["val/SWD_floor"] > 0
    assert [(tick, resolution) for tick, resolution, _ in album.grids(gan_run)] == [(108, 8), (204, 16), (210, 16)]
    with Image.open(gan_run / "samples" / "progress.gif") as animation:
        assert animation.n_frames == 3


def test_the_guide_takes_part_in_every_second_step_once_the_last_stage_has_faded_in(gan_run):
    assert [row["tick"] for row in metrics(gan_run) if "guide_loss" in row] == [174, 186, 198, 210]


def test_kills_in_mid_fade_and_on_a_stage_boundary_change_nothing(gan_run, run, tmp_path):
    (tmp_path / "killer.py").write_text(KILLER)
    command = "train", "--config-dir", tmp_path, *EVERY_STEP, *VARIANT, "+callbacks.kill._target_=killer.Kill"
    command += (f"run_dir={run}", "data.num_workers={8:0,16:1}")
    for tick in (24, 120, 138):
        koja(*command, env={"KILL_AFTER_TICK": str(tick)}, code=-signal.SIGKILL)
        assert saved_ticks(run)[-1] == tick
    koja(*command)
    assert_same_run(run, gan_run)
    assert album_of(run) == album_of(gan_run)
    ours, theirs = (checkpoint_format.read(next((own / "checkpoints").glob("*210.ckpt"))) for own in (run, gan_run))
    for states in zip(ours["optimizer_states"], theirs["optimizer_states"], strict=True):
        torch.testing.assert_close(*(own["state"] for own in states), atol=0, rtol=0)


def test_a_run_that_stops_early_and_is_trained_on_is_the_longer_run(gan_run, run):
    stopped = koja("train", *EVERY_STEP, *VARIANT, "max_ticks=36", f"run_dir={run}")
    assert "at 8 px, 60% faded in; all the stages take max_ticks=210" in stopped.stdout
    assert (library.load(run).resolution, library.load(run).fade) == (8, 0.6)
    koja("train", f"resume={run}", "max_ticks=210")
    assert torch.equal(library.load(run).sample(), library.load(gan_run).sample())


def test_mixed_precision_trains_and_narrow_weights_are_refused(run):
    command = "train", "experiment=gan_tiny", *VARIANT, "max_ticks=12"
    koja(*command, "trainer.precision=bf16-mixed", f"run_dir={run}")
    assert np.isfinite(metrics(run)[0]["critic_loss"])
    assert "float32" in koja(*command, "trainer.precision=bf16-true", f"run_dir={run}-true", code=2).stderr


def test_the_model_is_the_moving_average(gan_run):
    before, after = (checkpoint_format.read(file)["state_dict"] for file in sorted(gan_run.glob("checkpoints/*"))[-2:])
    expected = before["network.first.weight"].lerp(after["generator.first.weight"], 10 / 34)
    torch.testing.assert_close(library.load(gan_run).first.weight, expected)
    assert not torch.allclose(expected, after["generator.first.weight"])


def test_sample_writes_a_grid_or_a_folder(gan_run, tmp_path):
    model = shutil.copytree(gan_run / "model", tmp_path / "model")
    flags = "--count", 6, "--seed", 5, "--class", "ring", "--interpolate", 3
    koja("sample", model, *flags, "--out", tmp_path / "new" / "grid.PNG")
    koja("sample", model, *flags, "--out", tmp_path / "each")
    expected = library.load(model).sample(6, seed=5, class_name="ring", interpolate=3).permute(0, 2, 3, 1).numpy()
    assert np.array_equal([np.asarray(Image.open(file)) for file in sorted((tmp_path / "each").iterdir())], expected)
    sheet = np.asarray(Image.open(tmp_path / "new" / "grid.PNG"))
    assert sheet.shape == (2 * 18 + 2, 3 * 18 + 2, 3)
    assert np.array_equal(sheet[20:36, 20:36], expected[4])


def test_sample_refuses_what_it_cannot_do(gan_run, names_run, tmp_path):
    out = "--out", tmp_path / "a.png"
    for arguments, words in (
        ((gan_run, *out, "--count", 0), "--count must be"),
        ((gan_run, *out, "--count", 10**9), "Give --out a folder"),
        ((gan_run, "--out", __file__), "is a file"),
        ((gan_run, *out, "--class", "rings"), "Did you mean ring?"),
        ((names_run, *out), "needs a run of data=images"),
    ):
        assert words in koja("sample", *arguments, code=2).stderr
    assert not [*tmp_path.iterdir()]


def test_evaluate_gives_the_distance_beside_its_baselines(gan_run, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(dino := tmp_path / "dino")
    options = "--json", "--out", tmp_path, "data.feature_resolution=28"
    measures = json.loads(koja("evaluate", gan_run, *options, f"data.feature_model={dino}").stdout)
    note, count, model, floor = measures["on DINOv2 features"].values()
    assert ("Inception" in note, count, [*floor]) == (True, 32, ["KID", "Fréchet distance", "precision", "recall"])
    assert floor["Fréchet distance"] < model["Fréchet distance"]
    without = koja("evaluate", gan_run, *options, "data.feature_model=./nowhere")
    assert json.loads(without.stdout) == measures | {"on DINOv2 features": "not measured"}
    assert "nowhere is not a folder" in without.stderr
    model, floor, blurred, untrained = (row["mean"] for row in measures["sliced Wasserstein distance"].values())
    assert floor < min(model, blurred, untrained)
    assert model != untrained
    assert measures["samples beside their nearest real pictures"] == str(tmp_path / "nearest.png")
    assert Image.open(tmp_path / "nearest.png").size == (8 * 66 + 2, 8 * 66 + 2)


def test_a_generator_that_copies_one_picture_is_exposed(gan_run, tmp_path):
    data = images(write(tmp_path / "data", {f"ring/{seed}.png": noise(seed, (16, 16)) for seed in range(9)}))
    copier, data.feature_model = library.load(gan_run), None
    copier.classes, data.store.classes = ["ring"], ["ring"]
    copier.draw = lambda codes: data.pictures(np.full(len(codes), 4), 16).flip(-1)
    _, _, to_data, to_each_other, _ = evaluation.evaluate(copier, data, tmp_path).values()
    assert to_data["from a sample"] < 1 < 50 < to_data["from another real picture"]
    assert to_each_other["among samples"] < 1 < 50 < to_each_other["among real pictures"]
    sheet = np.asarray(Image.open(tmp_path / "nearest.png"))
    assert np.array_equal(sheet[2:66, 2:66], sheet[2:66, 68:132])


def test_onnxruntime_draws_what_the_generator_does_in_the_middle_of_a_fade(tmp_path):
    spec = {"max_resolution": 16, "classes": ["a", "b"]}
    generator = Generator(
        spec, latent_size=4, channel_base=64, max_channels=8, conditional=True, components=8, clip=True
    )
    generator.mixture.fit(lambda label, count: torch.randn(64, 768))
    generator.resolution, generator.fade = 16, 0.3
    export_onnx(generator, tmp_path / "out")
    latents, classes = torch.randn(7, 4), torch.arange(7) % 2
    session = onnxruntime.InferenceSession(tmp_path / "out" / "model.onnx")
    (pictures,) = session.run(None, {"latents": latents.numpy(), "classes": classes.numpy()})
    assert abs(pictures - generator(latents, classes).detach().numpy()).max() < 1e-4


def test_it_learns_the_colour_of_each_class(run, tmp_path):
    colours = {"red": (220, 30, 30), "blue": (30, 30, 220)}
    files = {f"{name}/{own}.png": Image.new("RGB", (8, 8), colours[name]) for name in colours for own in range(8)}
    settings = "data.max_resolution=8", "data.images_per_stage=1200", "data.batch_size=8", "data.micro_batch_size=8"
    settings += "model.network.conditional=true", "model.augment=[]", "validation.every_ticks=9999", "model.lr=0.02"
    koja("train", "experiment=gan_tiny", f"data.path={write(tmp_path / 'data', files)}", *settings, f"run_dir={run}")
    for name, colour in colours.items():
        assert library.load(run).sample(16, class_name=name).float().mean((0, 2, 3)).tolist() == pytest.approx(
            colour, abs=50
        )


def test_a_conditional_model_refuses_labels_that_cannot_be_read(tmp_path):
    files = {f"{name}/{own}.png": Image.new("RGB", (8, 8), name) for name in ("red", "blue") for own in range(8)}
    path = write(tmp_path / "data", files | {"labels.csv": b"file,label\nred/0.png,0.5\n"})
    arguments = "experiment=gan_tiny", f"data.path={path}", "model.network.conditional=true", f"run_dir={tmp_path}/run"
    assert "set data.labels=folders" in koja("train", *arguments, code=2).stderr
