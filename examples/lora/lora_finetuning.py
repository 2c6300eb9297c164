"""Fine-tunes a causal language model with LoRA. This is ordinary Lightning code, which imports nothing from koja."""

from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.utils.data import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup


class TextBlocks(Dataset[Tensor]):
    """A text file, cut into blocks of `block_tokens` token ids. The last twentieth is held out for validation."""

    def __init__(self, path: str, tokenizer: str, block_tokens: int, held_out: bool = False) -> None:
        text = Path(path).read_text(encoding="utf-8")
        ids = torch.tensor(AutoTokenizer.from_pretrained(tokenizer)(text, verbose=False)["input_ids"])
        if (count := len(ids) // block_tokens) < 2:
            raise ValueError(f"{path} has {len(ids)} tokens, too few for two blocks of {block_tokens}.")
        blocks = ids[: count * block_tokens].view(count, block_tokens)
        first_held_out = count - max(1, count // 20)
        self.blocks = blocks[first_held_out:] if held_out else blocks[:first_held_out]

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, index: int) -> Tensor:
        return self.blocks[index]


class LoraLanguageModel(LightningModule):
    """A frozen Transformers model, with a trained low-rank update of each linear layer in its blocks."""

    def __init__(self, pretrained: str, rank: int, alpha: float, dropout: float, lr: float) -> None:
        super().__init__()
        self.lr = lr
        self.tokenizer = AutoTokenizer.from_pretrained(pretrained)
        # Without use_kernels=False, Transformers would fetch other kernels from the Hub at the first eval() on a GPU.
        base = AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.float32, use_kernels=False)
        lora = LoraConfig(
            task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules="all-linear"
        )
        self.model = get_peft_model(base, lora).train()  # Transformers loads a model in evaluation mode.
        # This constructor loads the frozen weights at every start, so koja may leave them out of checkpoints.
        self.model.is_pretrained = True

    def training_step(self, blocks: Tensor, batch_idx: int) -> Tensor:
        return self.model(input_ids=blocks, labels=blocks).loss

    def validation_step(self, blocks: Tensor, batch_idx: int) -> None:
        self.log("val/loss", self.model(input_ids=blocks, labels=blocks).loss, batch_size=len(blocks))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], self.lr)
        steps = int(self.trainer.estimated_stepping_batches)
        scheduler = get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def complete(self, prompt: str, new_tokens: int = 40) -> str:
        inputs = self.tokenizer(prompt, return_tensors="pt").to(self.device)
        ids = self.model.generate(**inputs, max_new_tokens=new_tokens, pad_token_id=self.tokenizer.eos_token_id)
        return self.tokenizer.decode(ids[0], skip_special_tokens=True)
