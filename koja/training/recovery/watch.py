"""Watches each step for a loss or a gradient that is not finite or is a spike, and for running out of memory."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, NoReturn

import torch

from koja.config.schema import Recovery
from koja.data.step import Step
from koja.distributed.blocks import local_shard
from koja.distributed.collectives import gather, raise_on_all_ranks
from koja.errors import NonFiniteError
from koja.runs.checkpoint_format import RecentSteps
from koja.runs.pretrained import frozen_weights
from koja.system.devices import is_free_to_read, is_out_of_memory
from koja.system.display import printed
from koja.training.step.loss_reduction import NonFiniteLossError
from koja.training.step.micro_batches import MicroBatchRunner

_LEAST_STEPS = 8
"""Fewer values than this say little of a measure's range, so `_EARLY_RANGE` times their largest stands in for it."""
_EARLY_RANGE = 10
_LEAST_RANGE = 0.01
"""A share of a measure's largest value so far. Once a loss is nearly zero, any hard batch would pass for a spike."""


class Trouble(NamedTuple):
    kind: Literal["step", "memory", "weights"]
    """With "weights", a tensor was found not to be finite, and the step that made it so is not known."""
    what: str
    step: int = 0
    slot: int | None = None
    """The micro-batch at fault, if it is known."""
    earlier_ticks: tuple[int, ...] = ()
    """The ticks at which the latest trained steps began, as far as the run may go back."""


class Troubled(BaseException):
    """Leaves the loop on all ranks, without a save."""

    def __init__(self, trouble: Trouble) -> None:
        super().__init__(trouble)
        self.trouble = trouble


class _Unjudged(NamedTuple):
    step: int
    names: list[str]
    values: Any
    arrival: Any


def is_spike(value: float, recent: Sequence[float], largest: float, factor: float, *, is_norm: bool) -> bool:
    """Say whether a value tops the recent ones by `factor` times their range, which for a norm starts at zero."""
    if len(recent) < 2 or value <= (top := max(recent)):
        return False
    if len(recent) < _LEAST_STEPS:  # A loss that can be negative may start near zero, and then has no scale yet.
        return min(recent) > 0 and value - top > factor * _EARLY_RANGE * top
    spread = max(top - (0 if is_norm else min(recent)), _LEAST_RANGE * largest)
    return spread > 0 and value - top > factor * spread


class TroubleWatch:
    """Without `settings`, this measures nothing, and only reports the trouble that stops a run anyway.

    On a GPU, a step is judged one step late, when reading its values no longer waits.

    Args:
        saved: What the checkpoint holds of recent steps, unless those are no longer a fair comparison.
        is_thorough: Whether to look at every weight and buffer after each step, which takes time.
    """

    def __init__(
        self,
        runner: MicroBatchRunner,
        settings: Recovery | None,
        saved: RecentSteps | None,
        *,
        is_thorough: bool,
    ) -> None:
        self.runner, self.stage, self.settings = runner, runner.stage, settings
        self._is_thorough = is_thorough
        runner.measures_gradients = settings is not None
        saved = saved or RecentSteps(values={}, largest={}, ticks=[])
        window, rewind = (0, 0) if settings is None else (settings.window, settings.rewind_steps)
        self._values = {name: deque(values, window) for name, values in saved["values"].items()}
        self._largest = dict(saved["largest"])
        self._ticks = deque(saved["ticks"], max(1, rewind))
        self._unjudged: deque[_Unjudged] = deque()

    @property
    def horizon(self) -> int:
        """The earliest tick that a recovery could now go back to."""
        return self._ticks[0] if self._ticks else self.stage.tick

    def state(self) -> RecentSteps:
        values = {name: [*recent] for name, recent in self._values.items()}
        return RecentSteps(values=values, largest=dict(self._largest), ticks=[*self._ticks])

    def note_infinities(self) -> None:
        self._never_finite = self._not_finite()  # An attention mask, for one, may hold infinities on purpose.

    def find_spoiled(self) -> str | None:
        """Name a weight or a buffer that training has given an infinity or a NaN. All ranks must call this."""
        return min(self._not_finite() - self._never_finite, default=None)

    def _not_finite(self) -> set[str]:
        module = self.runner.module
        frozen = frozen_weights(module)
        tensors = [entry for entry in (*module.named_parameters(), *module.named_buffers()) if entry[0] not in frozen]
        return {*gather(name for name, tensor in tensors if not local_shard(tensor).isfinite().all())}

    def after_step(self, step: Step) -> None:
        """Take the measures of a step that was trained. The ranks' next collective must be a `gather`."""
        if self.settings is None:
            return
        measures = {f"loss of pass {place + 1}": mean for place, mean in enumerate(self.runner.losses.means)}
        measures |= {f"norm of gradient {number + 1}": norm for number, norm in self.runner.gradient_norms.items()}
        device = self.runner.module.device
        if is_free_to_read(device) or device.type == "mps" or not measures:  # MPS has no float64.
            self._unjudged.append(_Unjudged(step.index, [*measures], measures.values(), None))
            self.check()
        else:
            self.check()
            values = torch.stack([value.to(device, torch.float64, non_blocking=True) for value in measures.values()])
            on_host, arrival = values.to("cpu", non_blocking=True), torch.get_device_module(device).Event()
            arrival.record()
            self._unjudged.append(_Unjudged(step.index, [*measures], on_host, arrival))
        if self._is_thorough and (name := self.find_spoiled()) is not None:
            self.check()
            self._raise(Trouble("step", f"The tensor {name} stops being finite", step.index))

    def check(self) -> None:
        """Judge the steps that are waiting."""
        while self._unjudged:
            step, names, values, arrival = self._unjudged.popleft()
            if arrival is not None:
                arrival.synchronize()
                self.runner.losses.check(before_step=step + 1)  # This knows which micro-batch is at fault.
            self._judge(step, dict(zip(names, map(float, values), strict=True)))

    def _judge(self, step: int, values: dict[str, float]) -> None:
        assert self.settings is not None
        scaler = self.runner.module.trainer.scaler
        if scaler is not None and scaler.is_enabled():  # Under float16, the scaler itself leaves such a step out.
            values = {name: value for name, value in values.items() if math.isfinite(value)}
        for name, value in values.items():
            is_norm, recent = name.startswith("norm"), self._values.get(name, ())
            factor = self.settings.gradient_spike if is_norm else self.settings.loss_spike
            said = name if len(values) > 2 else "gradient's norm" if is_norm else "loss"
            if not math.isfinite(value):
                self._raise(Trouble("step", f"The {said} is {value}", step))
            if factor is not None and is_spike(value, recent, self._largest.get(name, 0), factor, is_norm=is_norm):
                what = f"The {said} spikes to {printed(value)}, from at most {printed(max(recent))} in recent steps,"
                self._raise(Trouble("step", what, step))
        for name, value in values.items():
            self._values.setdefault(name, deque(maxlen=self.settings.window)).append(value)
            self._largest[name] = max(self._largest.get(name, 0), abs(value))
        self._ticks.append(self.stage.tick_before(step))

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Wrap the loop in this, to turn the errors that a run can get past into `Troubled`."""
        try:
            yield
        except NonFiniteLossError as error:  # All ranks raise these two alike.
            if self.settings is None and self.find_spoiled() is not None:
                raise Troubled(Trouble("weights", str(error))) from None
            while self._unjudged and self._unjudged[-1].step >= error.step:
                self._unjudged.pop()
            self.check()
            self._raise(Trouble("step", f"The loss is {error.value}", error.step, error.slot))
        except NonFiniteError as error:
            raise Troubled(Trouble("weights", str(error))) from None
        except (RuntimeError, MemoryError) as error:
            runner = self.runner
            # Under fsdp or Lightning's manual optimisation, the other ranks may be waiting where no alarm reaches.
            if not is_out_of_memory(error) or not runner.in_micro_batch or runner.is_sharded or runner.is_stock_manual:
                raise
            step, slot = runner.abandon_pass()
            cause = str(error).partition("\n")[0].partition(". If reserved")[0][:300].rstrip(".")
            self._raise(Trouble("memory", f"Memory runs out ({cause or type(error).__name__})", step, slot))

    def _raise(self, trouble: Trouble) -> NoReturn:
        raise_on_all_ranks(Troubled(trouble._replace(earlier_ticks=(*self._ticks,))))
