"""Trains a recogniser by CTC."""

import logging
from typing import Any

import torch

from koja import views
from koja.data.buckets import like_lengths
from koja.data.row_cache import progress
from koja.data.rows import Padded
from koja.data.step import Step, gather
from koja.errors import InputError
from koja.models.optim import ScheduledAdamW
from koja.readers.splits import scored_split
from koja.recipes.speech.alphabet import BLANK, outputs_needed
from koja.recipes.speech.augment import Augment
from koja.recipes.speech.corpus import Corpus
from koja.recipes.speech.data import VALIDATION_FRAMES, Speech, SpeechBatch
from koja.recipes.speech.recogniser import Recogniser
from koja.recipes.speech.scores import Heard, error_rates
from koja.system.devices import send
from koja.system.display import command

log = logging.getLogger(__name__)
_LOGGED_CLIPS = 3
_SHOWN_CLIPS = 5
_VIEWED_CLIPS = 32


class CtcModule(ScheduledAdamW):
    expects = "transcribed speech"
    main_metric = "val/CER"  # unlike WER, it means something for text without spaces

    def __init__(self, network: Recogniser, *, augment: Augment, **optimiser: Any) -> None:
        super().__init__(**optimiser)
        self.network = network
        self.augment = augment
        self._heard: list[Heard] = []

    def on_train_batch_start(self, batch: Step, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        self.augment.follow(batch.progress)

    def training_step(self, batch: SpeechBatch) -> dict[str, Any]:
        network, texts = self.network, batch["texts"]
        least = batch["frames"].new_tensor(
            [(outputs_needed(text) - 1) * network.frames_per_output + 1 for text in texts]
        )
        features, frames = self.augment.perturb(batch["features"], batch["frames"], least, network.features.kind)
        scores = network(features, frames, self.augment.mask).float().log_softmax(-1).transpose(0, 1)
        if torch.are_deterministic_algorithms_enabled():
            scores = scores.cpu()  # CTC's backward pass has no deterministic CUDA kernel
        # From the texts, since a tf.Example's own ids come without an alphabet to read them by.
        labels = send(network.alphabet.encode("".join(texts)), scores.device)
        lengths = network.outputs(frames).tolist(), [len(text) for text in texts]
        loss = torch.nn.functional.ctc_loss(scores, labels, *lengths, BLANK, reduction="sum")  # type: ignore[arg-type]
        return {"loss": loss.to(self.device) / len(labels), "weight": len(labels)}

    def validation_step(self, batch: SpeechBatch) -> None:
        heard = self.network.decode(self.network(batch["features"], batch["frames"]), batch["frames"])
        self._heard += map(Heard, batch["texts"], heard)

    def on_validation_epoch_end(self) -> None:
        pairs, self._heard = gather(self._heard), []
        for name, value in error_rates(pairs).items():
            self.log(f"val/{name}", value, prog_bar=True)
        for pair in pairs[:: -(-len(pairs) // _LOGGED_CLIPS)]:
            log.info("  %r heard as %r", *pair)

    def evaluate(self, data: Speech, is_training_data: bool) -> dict[str, Any]:
        if is_training_data and "test" not in data.sources:
            name, corpus = "validation, since there is no test split", data.splits[1]
            if not corpus.utterances:
                raise InputError("The run has no test split and held nothing out. Name a corpus with --data.")
        else:
            corpus = data.read(scored_split(data.sources), self.network.features)
            name = corpus.rejects.source
            if corpus.rejects.count:
                log.warning("%s", corpus.rejects)
        pairs, plain = self._transcribe(corpus)
        worst = sorted(range(len(pairs)), key=lambda index: -pairs[index].letter_errors)[:_SHOWN_CLIPS]
        return {
            "split": name,
            "clips": len(pairs),
            **error_rates(pairs),
            **({"without the language model": error_rates(plain)} if self.network.search else {}),
            "worst": {corpus.utterances[own].place: pairs[own]._asdict() for own in worst if pairs[own].letter_errors},
        }

    def view(self, data: Speech) -> list[views.Section]:
        source, corpus = ("validation", data.splits[1]) if data.splits[1].utterances else ("training", data.splits[0])
        corpus = corpus.where(set(corpus.utterances[:_VIEWED_CLIPS]).__contains__)
        pairs = sorted(
            zip(self._transcribe(corpus)[0], corpus.utterances, strict=True), key=lambda own: -own[0].letter_errors
        )
        rows = [(own.place, [views.Span(pair.said)], pair.marked()) for pair, own in pairs[: 2 * _SHOWN_CLIPS]]
        note = f"The worst of {len(pairs)} {source} clips. Red is misheard, and what is struck out was missed."
        return [views.table("Transcripts", ["Clip", "Said", "Heard"], rows, note)]

    def showcase(self, data: Speech, run: str) -> str:
        corpus = data.splits[1] if data.splits[1].utterances else data.splits[0]
        pairs, _ = self._transcribe(corpus.where(corpus.utterances[:_SHOWN_CLIPS].__contains__))
        lines = ["Said → heard:", *(f"  {pair.said} → {pair.heard}" for pair in pairs)]
        return "\n".join([*lines, "For more:", f"  {command('transcribe', run, 'clip.wav')}"])

    @torch.no_grad()
    def _transcribe(self, corpus: Corpus) -> tuple[list[Heard], list[Heard]]:
        """With the language model, and without."""
        heard: dict[bool, dict[int, str]] = {True: {}, False: {}}
        with progress("Transcribing", len(corpus.utterances)) as advance_to:
            for indices in like_lengths(corpus.frames, VALIDATION_FRAMES):
                rows = [{"features": corpus.rows[corpus.utterances[index].row]["features"]} for index in indices]
                batch = Padded.stack(rows).to(self.device)
                frames = batch.lengths["features"]
                logits = self.network(batch["features"], frames)
                for uses_model, own in heard.items():
                    own |= zip(
                        indices.tolist(), self.network.decode(logits, frames, language_model=uses_model), strict=True
                    )
                advance_to(len(heard[True]))
        first, second = (
            [Heard(own.text, texts[index]) for index, own in enumerate(corpus.utterances)] for texts in heard.values()
        )
        return first, second
