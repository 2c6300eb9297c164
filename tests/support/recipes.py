"""A tiny run of each recipe, and its verb."""

from support import ROOT, koja
from support.recordings import sample_clips, write_lines

WAV2VEC2 = ROOT / "tests/release/stored/release-0.1.0/backbones/wav2vec2"
RECIPES = {
    "names": ["experiment=names_tiny"],
    "ud_biaffine": ["experiment=ud_tiny"],
    "ud_fast": ["experiment=ud_tiny", "model=ud_fast"],
    "ud_embeds": ["experiment=ud_tiny", "model=ud_embeds"],
    "ctc": ["experiment=speech_tiny"],
    "wav2vec2": [
        *("experiment=speech_wav2vec2", f"data.backbone={WAV2VEC2}", "model.network.frozen_layers=1", "threads=1"),
        *("max_ticks=96", "data.batch_size=4", "data.micro_batch_size=2", "data.max_validation_clips=4"),
    ],
    "gan": ["experiment=gan_tiny"],
    "sae": ["experiment=sae_tiny"],
}


def use(name, run, folder, *flags, **options):
    """Return what the recipe's verb prints or draws."""
    text, picture = write_lines(folder / "text.txt", ["The dog runs."]), folder / "grid.png"
    verb, *arguments = {
        "names": ["translate", "김민준", "--age", 30],
        "ud_biaffine": ["parse", text],
        "ud_fast": ["parse", text],
        "ud_embeds": ["parse", text],
        "ctc": ["transcribe", sample_clips()[0][0]],
        "wav2vec2": ["transcribe", sample_clips()[0][0]],
        "gan": ["sample", "--count", 4, "--out", picture],
        "sae": ["steer", "The", "--feature", 0, "--strength", 1, "--tokens", 4],
    }[name]
    printed = koja(verb, run, *arguments, *flags, **options).stdout
    return picture.read_bytes() if name == "gan" else printed
