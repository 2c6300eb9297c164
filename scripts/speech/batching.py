"""What bucketing saves: padding beside Lhotse's sampler, and training time beside random batches."""

from pathlib import Path

from koja.config.compose import Request
from koja.config.overrides import parse
from koja.recipes.speech.data import Speech
from koja.recipes.speech.features import FRAMES_PER_SECOND
from koja.training.stage import open_stages
from scripts.running import spread
from scripts.stopwatch import training_seconds

_EPOCHS = 5


def _default_data(manifest: Path) -> Speech:
    (stage,) = open_stages(Request([parse("data=speech"), parse(f"data.path={manifest}")]).compose())
    assert isinstance(stage.data, Speech)
    return stage.data


def _at_random(data: Speech) -> list[str]:
    """As many clips a batch, on average."""
    size = round(len(data.splits[0].utterances) / data.schedule(0).steps_per_epoch)
    return [f"data.batch_size={size}", "data.max_frames=null", f"data.mixing={2**40}"]


def padding_beside_lhotse(manifest: Path) -> None:
    from lhotse import CutSet, MonoCut
    from lhotse.dataset import DynamicBucketingSampler

    data = _default_data(manifest)
    schedule, seconds = data.schedule(0), (data.splits[0].frames / FRAMES_PER_SECOND).tolist()
    shares = [100 * schedule.padding_share(epoch) for epoch in range(_EPOCHS)]
    print(f"koja: {spread(shares, '%')} padding in {schedule.steps_per_epoch} batches")
    cuts = CutSet.from_cuts(MonoCut(str(index), 0, own, 0) for index, own in enumerate(seconds))
    limits = {"max_duration": data.bucketing["max_padded"] / FRAMES_PER_SECOND, "max_cuts": data.batch_size}
    for buckets in (10, 30):
        sampler, shares = DynamicBucketingSampler(cuts, **limits, num_buckets=buckets, shuffle=True), []
        for epoch in range(_EPOCHS):
            sampler.set_epoch(epoch)
            batches = [[cut.duration for cut in batch] for batch in sampler]
            shares.append(100 - 100 * sum(map(sum, batches)) / sum(len(batch) * max(batch) for batch in batches))
        print(f"Lhotse, {buckets} buckets: {spread(shares, '%')} padding in {len(batches)} batches")


def rate_beside_random_batches(manifest: Path, rounds: int, work: Path) -> None:
    data = _default_data(manifest)
    shared, audio_seconds = (
        ("data=speech", f"data.path={manifest}", "max_epochs=1"),
        data.splits[0].frames.sum() / FRAMES_PER_SECOND,
    )
    rates, ratios = [], []
    for attempt in range(rounds):
        bucketed = training_seconds(work / f"bucketed-{attempt}", *shared)
        ratios.append(training_seconds(work / f"random-{attempt}", *shared, *_at_random(data)) / bucketed)
        rates.append(audio_seconds / bucketed)
    print(f"Seconds of audio trained a second: {spread(rates)}; against random batches: {spread(ratios, '×')}")
