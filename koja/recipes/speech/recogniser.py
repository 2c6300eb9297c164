"""What `koja.load` returns for either model: recordings of any length in, text out."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, overload

import numpy as np
import soxr
import torch
from torch import Tensor, nn

from koja.contract import Service
from koja.data.rows import Padded
from koja.errors import InputError, check_number
from koja.recipes.speech.alphabet import Alphabet
from koja.recipes.speech.audio import (
    CUT,
    DAMAGED,
    MAX_RATE,
    MIN_RATE,
    AudioError,
    is_silent,
    mono,
    open_audio,
    read_blocks,
)
from koja.recipes.speech.decoding import BeamSearch, greedy
from koja.recipes.speech.features import FRAMES_PER_SECOND, Features
from koja.recipes.speech.language_model import LanguageModel
from koja.recipes.speech.pauses import Tape, cut_between_words, widened
from koja.recipes.speech.serving import transcribe_service
from koja.recipes.speech.transcript import Transcript
from koja.recipes.speech.words import Aligned, Word, align
from koja.system.display import expand

log = logging.getLogger(__name__)
Audio = str | os.PathLike[str] | np.ndarray | Tensor
Mask = Callable[[Tensor, Tensor, int], Tensor]
"""SpecAugment, given states, their lengths and the frames in one of their steps."""
_MIN_PIECE_FRAMES, _MAX_PIECE_FRAMES = 200, 3000


class Recogniser(nn.Module, ABC):
    def __init__(self, spec: dict[str, Any], *, beam: int, lm_weight: float, letter_bonus: float) -> None:
        super().__init__()
        check_number("model.network.beam", beam, whole=True, at_least=1, at_most=1000)
        check_number("model.network.lm_weight", lm_weight, at_least=0, at_most=10)
        check_number("model.network.letter_bonus", letter_bonus, at_least=-10, at_most=10)
        self.alphabet = Alphabet(spec["letters"])
        self.features = Features(**spec["features"])
        self.frames_per_output: int = spec["frames_per_output"]
        self.from_records: bool = spec["from_records"]
        self.piece_frames = min(max(round(1.25 * spec["longest_frames"]), _MIN_PIECE_FRAMES), _MAX_PIECE_FRAMES)
        model = LanguageModel(spec["ngrams"], spec["letters"])
        self.search = BeamSearch(self.alphabet, model, beam, lm_weight, letter_bonus) if spec["ngrams"] else None

    @abstractmethod
    def forward(self, features: Tensor, frames: Tensor, mask: Mask | None = None) -> Tensor:
        """Logits, [clips, steps, alphabet]. A clip's first `outputs(frames)` do not depend on the rest of its batch."""

    def outputs(self, frames: Tensor) -> Tensor:
        return (frames + self.frames_per_output - 1) // self.frames_per_output

    def decode(self, logits: Tensor, frames: Tensor, *, language_model: bool = True) -> list[str]:
        scores = _log_probabilities(logits)
        clips = [own[:steps] for own, steps in zip(scores, self.outputs(frames).tolist(), strict=True)]
        return [self.search(own) if self.search and language_model else greedy(own, self.alphabet) for own in clips]

    @overload
    def transcribe(self, audio: Audio, sample_rate: int | None = None, *, language_model: bool = True) -> str: ...
    @overload
    def transcribe(
        self, audio: list[Any], sample_rate: int | None = None, *, language_model: bool = True
    ) -> list[str]: ...
    def transcribe(self, audio: Any, sample_rate: int | None = None, *, language_model: bool = True) -> Any:
        """The text of a file, or of samples at `sample_rate` (a second dimension is channels); for a list, a list."""
        if not isinstance(audio, str | os.PathLike | np.ndarray | Tensor):
            if not isinstance(audio, Iterable) or isinstance(audio, bytes):
                raise InputError(f"transcribe takes paths or arrays of samples, not {type(audio).__name__}.")
            return [self.transcribe(own, sample_rate, language_model=language_model) for own in audio]
        return self.listen(audio, sample_rate, language_model=language_model).text

    def listen(self, audio: Audio, sample_rate: int | None = None, *, language_model: bool = True) -> Transcript:
        """Transcribe one recording, with the times of its words."""
        if not isinstance(audio, str | os.PathLike | np.ndarray | Tensor):
            raise InputError(f"listen takes one path or array of samples, not {type(audio).__name__}.")
        is_array = isinstance(audio, np.ndarray | Tensor)
        blocks = self._array_blocks(audio, sample_rate) if is_array else self._file_blocks(audio)  # type: ignore[arg-type]
        tape = Tape(blocks, self.features.hop, self.piece_frames)
        try:
            words = [*self._words(tape, language_model)]
        except AudioError as error:
            raise InputError(f"{'The array' if is_array else audio}: {error}.") from error
        return Transcript(words, tape.samples_read / self.features.sample_rate, " " in self.alphabet.letters)

    def warn_of_foreign_features(self) -> None:
        if self.from_records:
            log.warning(
                "This model learnt from tf.Example features. Unless those were koja's own MFCCs, it will mishear."
            )

    def service(self) -> Service:
        return transcribe_service(self)

    def _file_blocks(self, path: str | os.PathLike[str]) -> Iterator[np.ndarray]:
        try:
            with open_audio(expand(path)) as file:
                if file.is_empty:
                    log.warning("%s holds no samples.", path)
                yield from read_blocks(file, self.features.sample_rate)
        except AudioError as error:
            if str(error) not in (CUT, DAMAGED):
                raise
            fault = "is cut short" if str(error) == CUT else "has gaps or damage"
            log.warning("%s %s. What it holds is transcribed.", path, fault)

    def _array_blocks(self, audio: np.ndarray | Tensor, sample_rate: int | None) -> Iterator[np.ndarray]:
        check_number("sample_rate", sample_rate, at_least=MIN_RATE, at_most=MAX_RATE)
        if isinstance(audio, np.ndarray) and audio.dtype.kind not in "iuf":
            raise InputError(f"Samples must be numbers, not {audio.dtype}. Give several paths as a list.")
        samples = np.asarray(audio.detach().cpu().float() if isinstance(audio, Tensor) else audio, np.float32)
        if samples.ndim not in (1, 2):
            raise InputError(f"Samples must have one or two dimensions; got the shape {samples.shape}.")
        if not samples.size:
            return
        samples = mono(
            samples[:, None] if samples.ndim == 1 else samples if len(samples) > samples.shape[1] else samples.T
        )
        rate = self.features.sample_rate
        yield samples if sample_rate == rate else soxr.resample(samples, sample_rate, rate)

    def _words(self, tape: Tape, language_model: bool) -> Iterator[Word]:
        hop = self.features.hop
        while (piece := tape.next_piece()) is not None:
            words, end = self._hear(piece.samples, language_model), -(-len(piece.samples) // hop)
            if piece.ends_in_speech:
                end = cut_between_words(piece.samples, hop, [own.steps for own in words])
            limit = piece.first_frame + min(end, len(piece.samples) // hop)
            spans = widened(piece.samples, hop, [own.steps for own in words]) if words else []
            for (word, marked, confidence), frames in zip(words, spans, strict=True):
                if marked.start < end:
                    start, stop = (int(min(piece.first_frame + own, limit)) for own in (frames.start, frames.stop))
                    yield Word(word, start / FRAMES_PER_SECOND, stop / FRAMES_PER_SECOND, round(confidence, 4))
            tape.advance(end)

    @torch.no_grad()
    def _hear(self, samples: np.ndarray, language_model: bool) -> list[Aligned]:
        """Return a piece's words, with their steps counted in frames."""
        if len(samples) < self.features.hop or is_silent(samples):
            return []
        batch = Padded.stack([{"features": self.features(samples)}]).to(next(self.parameters()).device)
        logits = self(batch["features"], frames := batch.lengths["features"])
        (text,), size = self.decode(logits, frames, language_model=language_model), self.frames_per_output
        words = align(text, _log_probabilities(logits)[0, : int(self.outputs(frames))], self.alphabet)
        return [own._replace(steps=range(own.steps.start * size, own.steps.stop * size)) for own in words]


def _log_probabilities(logits: Tensor) -> np.ndarray:
    return logits.float().log_softmax(-1).nan_to_num(-1e4).cpu().numpy()
