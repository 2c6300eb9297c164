"""Trains a sparse autoencoder."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from koja import views
from koja.data.row_cache import progress
from koja.data.schedule import cut
from koja.data.step import Step, gather
from koja.errors import InputError, check_counts, check_number
from koja.models.optim import ScheduledAdamW, require_float32_weights
from koja.readers.splits import scored_split
from koja.recipes.text import activations
from koja.recipes.text.autoencoder import Coded
from koja.recipes.text.data import Text
from koja.recipes.text.feature_index import FeatureIndex
from koja.recipes.text.features_command import describe
from koja.recipes.text.measures import Tally, cross_entropies, reconstruction_measures
from koja.recipes.text.network import TextAutoencoder
from koja.recipes.text.windows import Windows, cut_windows
from koja.system.devices import is_free_to_read
from koja.system.display import command, printable

log = logging.getLogger(__name__)
_EVALUATED_TOKENS, _SPLICED_TOKENS = 100_000, 16_000
_TOKENS_AT_ONCE = 8192
_SHOWN_FEATURES, _VIEWED_FEATURES = 3, 8
_GLANCED_TOKENS = 4000
_THRESHOLD_RATE = 0.01


class SaeModule(ScheduledAdamW):
    """The loss is the mean squared error of standardised activations, and so about the share of variance unexplained.

    Args:
        l1_weight: For `kind=l1`, on the latents' sum divided by the activations' width.
        dead_after_tokens: A latent that has been silent this long is dead. The `auxiliary_k` dead latents with the
            highest scores then learn to reconstruct the error, with `auxiliary_weight` (Gao and others, 2024).
        indexed_tokens: Of the training text, to find each feature's frequency and examples in.
    """

    expects = "a language model's activations"
    main_metric = "val/explained_variance"
    higher_is_better = True
    merged_buffers = {"last_fired": "max"}  # noqa: RUF012
    transient_attributes = ("_scores", "_threshold")

    def __init__(
        self,
        network: TextAutoencoder,
        *,
        l1_weight: float = 2.0,
        auxiliary_weight: float = 1 / 32,
        auxiliary_k: int = 64,
        dead_after_tokens: int = 30_000,
        indexed_tokens: int = 250_000,
        **optimiser: Any,
    ) -> None:
        super().__init__(**optimiser)
        check_number("model.l1_weight", l1_weight, at_least=0)
        check_number("model.auxiliary_weight", auxiliary_weight, at_least=0)
        check_counts(
            "model", auxiliary_k=auxiliary_k, dead_after_tokens=dead_after_tokens, indexed_tokens=indexed_tokens
        )
        self.network = network
        self.l1_weight, self.auxiliary_weight, self.auxiliary_k = l1_weight, auxiliary_weight, auxiliary_k
        self.dead_after_tokens, self.indexed_tokens = dead_after_tokens, indexed_tokens
        self.last_fired = nn.Buffer(torch.zeros(network.latents, dtype=torch.int64))
        self._tallies: list[Tally] = []
        self._is_indexed = False

    def setup(self, stage: str) -> None:
        require_float32_weights(self)
        if self.network.kind == "batch_top_k" and hasattr(self.trainer.strategy, "shards"):
            raise InputError("model.network.kind=batch_top_k needs the whole encoder on each rank. Use trainer=ddp.")

    def on_train_batch_start(self, batch: Step, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        if self.network.kind == "batch_top_k":
            self._find_threshold(batch)

    def _find_threshold(self, step: Step) -> None:
        """Find the score that k latents a token exceed in the whole step, however it is cut into micro-batches."""
        network, highest = self.network, []
        count = min(network.k * step.records + 1, network.latents * step.records)
        for micro in step.share:
            with self.trainer.precision_plugin.forward_context():
                scores = network.scores(network.standardise(micro.batch.to(self.device)))
            highest.append(scores.flatten().topk(min(count, scores.numel()), sorted=False).values.cpu())
        self._scores = scores if len(step.share) == 1 else None
        self._threshold = torch.cat(gather(highest)).topk(count, sorted=False).values.min().clamp(min=0).to(self.device)

    def _code(self, inputs: Tensor) -> Coded:
        if self.network.kind != "batch_top_k":
            return self.network(inputs)
        scores = self.network.scores(inputs) if self._scores is None else self._scores
        return self.network.code_above(inputs, scores, self._threshold)

    def training_step(self, batch: Tensor) -> Tensor:
        network, tick = self.network, self.step.tick
        coded = self._code(inputs := network.standardise(batch))
        loss = error = functional.mse_loss(coded.reconstruction.float(), inputs)
        if network.kind == "l1":
            loss = loss + self.l1_weight * coded.values.sum() / inputs.numel()
        is_dead = tick - self.last_fired >= self.dead_after_tokens
        if self.auxiliary_weight and (is_dead.any() if is_free_to_read(is_dead) else tick >= self.dead_after_tokens):
            loss = loss + self.auxiliary_weight * is_dead.any() * self._auxiliary_loss(inputs, coded, is_dead)
        firings = network.firings(coded)
        self.last_fired.masked_fill_(firings > 0, tick + self.step.records)
        self.log_dict({"error": error, "L0": firings.sum() / len(batch), "dead_share": is_dead.float().mean()})
        return loss

    def _auxiliary_loss(self, inputs: Tensor, coded: Coded, is_dead: Tensor) -> Tensor:
        if is_free_to_read(is_dead):
            scores = coded.scores[:, dead := is_dead.nonzero()[:, 0]]
        else:  # the living take part too, with a value of zero
            scores, dead = (
                coded.scores.masked_fill(~is_dead, -torch.inf),
                torch.arange(len(is_dead), device=self.device),
            )
        scores, places = scores.topk(min(self.auxiliary_k, len(dead)), sorted=False)
        scores = self.network.differentiable(inputs, scores, dead[places])
        # Under L1 a dead latent's scores are all below zero, where a ReLU would pass no gradient.
        values = functional.softplus(scores) if self.network.kind == "l1" else scores.relu()
        return functional.mse_loss(self.network.combine(values, dead[places]), inputs - coded.reconstruction.detach())

    def on_after_backward(self) -> None:
        self.network.keep_gradient_tangent()

    def on_train_batch_end(self, outputs: Any, batch: Step, batch_idx: int) -> None:
        self.network.renormalise()
        if self.network.kind == "batch_top_k":  # Early steps count for more, so that a short run catches up.
            self.network.threshold.lerp_(self._threshold, max(_THRESHOLD_RATE, 10 / (10 + batch.index)))

    def on_train_end(self) -> None:
        if self.trainer.is_global_zero:
            self.network.index = self._index(self.trainer.datamodule)  # type: ignore[attr-defined]
            self._is_indexed = True

    def complete_network(self, open_data: Callable[[], Text]) -> None:
        self.network.make_index = lambda: self._index(open_data())

    def _index(self, data: Text) -> FeatureIndex:
        log.info("Finding each feature's examples.")
        return FeatureIndex.of(self.network, data.examples(self.indexed_tokens))

    def validation_step(self, batch: Tensor) -> None:
        self._tallies.append(Tally.of(self.network, batch))

    def on_validation_epoch_end(self) -> None:
        tallies, self._tallies = gather(self._tallies), []
        for name, value in reconstruction_measures(tallies).items():
            self.log(f"val/{name}", value, prog_bar=name == "explained_variance")

    @torch.no_grad()
    def evaluate(self, data: Text, is_training_data: bool) -> dict[str, Any]:
        network, (split, windows) = self.network, self._held_out(data, is_training_data)
        windows, tallies = windows.select(windows.spread(_EVALUATED_TOKENS)), []
        with progress("Reconstructing", windows.tokens) as advance_to:
            for some in cut(windows.spread(windows.tokens), -(-_TOKENS_AT_ONCE * len(windows) // windows.tokens)):
                packed = activations.computed(network.language_model, windows, some)
                tallies.append(Tally.of(network, activations.unpacked(packed, len(network.mean))))
                advance_to(sum(tally.tokens for tally in tallies))
        spliced = [windows[index] for index in windows.spread(_SPLICED_TOKENS)]
        return {
            "split": split,
            **({"selected by": chosen} if (chosen := _selecting(data)) else {}),
            "tokens": windows.tokens,
            **reconstruction_measures(tallies),
            "cross_entropy": {"tokens": sum(map(len, spliced)), **cross_entropies(network, spliced)},
        }

    def _held_out(self, data: Text, is_training_data: bool) -> tuple[str, Windows]:
        """By the network's own language model, whatever the data module would load."""
        corpus, cutting = data.corpus, (self.network.language_model.tokenizer, self.network.context - 1)
        if is_training_data and "test" not in corpus.files:
            if not len(windows := corpus.windows(*cutting)[1]):
                raise InputError("The run has no test split and held nothing out. Name a text with --data.")
            return "validation, since there is no test split", windows
        texts = corpus.read(scored_split(corpus.files))
        if texts.dataset.left_out.count:
            log.warning("%s", texts.dataset.left_out)
        return texts.dataset.left_out.source, cut_windows(texts, *cutting)

    def view(self, data: Text) -> list[views.Section]:
        if not self._is_indexed:
            self.network.index = FeatureIndex.of(self.network, data.examples(_GLANCED_TOKENS))
        rows = []
        for number, frequency, examples, promotes in self.network.features(count=_VIEWED_FEATURES):
            spans = [span for own in examples for span in (views.Span("\n"), *own.spans())][1:]
            rows.append(
                (
                    str(number),
                    f"{frequency:.2%}",
                    spans,
                    [views.Span(printable(" · ".join(map(str.strip, promotes[:5]))))],
                )
            )
        note = "Those with the strongest examples, among features that are neither rare nor everywhere."
        return [views.table("Features", ["Feature", "Fires on", "Strongest examples", "Promotes"], rows, note)]

    def showcase(self, data: Text, run: str) -> str:
        lines = [*map(describe, features := self.network.features(count=_SHOWN_FEATURES))]
        lines += ["For more:", f"  {command('features', run, '--search', 'WORD')}"]
        for feature in features[:1]:
            strength = f"{feature.examples[0].activation:.3g}"
            lines.append(f"  {command('steer', run, 'It was', '--feature', feature.number, '--strength', strength)}")
        return "\n".join(lines)


def _selecting(data: Text) -> str:
    return ", ".join(f"data.{key}={own}" for key, own in data.corpus.selection.items() if own)
