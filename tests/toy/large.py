"""A module that passes its blocks to `koja.shard_block`, and ways to misuse that."""

import torch
from pytorch_lightning import LightningModule
from torch import nn
from toy_recipe import fault

import koja

WIDTH = 10


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(0.1), nn.Linear(WIDTH, WIDTH))
        nn.init.orthogonal_(self.layers[0].weight)

    def forward(self, values):
        return values + self.layers(values)


class Large(LightningModule):
    """It logs the most blocks that a rank has held whole at once."""

    def __init__(self, lr, mistake=None):
        super().__init__()
        self.lr, self.first, self.blocks = lr, nn.Linear(4, WIDTH), nn.ModuleList()
        for _ in range(3):
            block = Block()
            if mistake == "tied":
                self.first.bias = block.layers[0].bias
            self.blocks.append(koja.shard_block(block))
            block.layers.register_forward_hook(self.count_whole_blocks)
        self.blocks[1].load_state_dict(Block().state_dict())
        self.blocks[0].requires_grad_(False).is_pretrained = True
        self.last = nn.Linear(WIDTH, 1, device="meta" if mistake == "meta" else None)
        self.most_held, self.mistake = 0, mistake
        if mistake == "initialised":
            self.blocks[2].layers[3].weight.data.normal_()
        if mistake == "rows":
            self.blocks[2].layers[3].bias.data[2:7].fill_(1)
        if mistake == "extended":
            self.blocks[2].layers.append(nn.Linear(WIDTH, WIDTH))

    transient_attributes = ("most_held",)

    def on_fit_start(self):
        if self.mistake == "late":
            nn.init.normal_(self.last.weight)

    def on_train_batch_end(self, *_):
        if self.mistake == "one rank" and self.trainer.is_global_zero:
            self.last.weight.data.mul_(0.5)
        if self.mistake == "norm":
            print(self.first.weight.norm().item())

    def count_whole_blocks(self, *_):
        if not self.training:
            held = sum(type(block.layers[0].weight) is nn.Parameter for block in self.blocks)
            self.most_held = max(self.most_held, held)

    def forward(self, points, rounds=1):
        values = self.first(points)
        order = (0, 2, 1) if self.mistake == "order" and self.global_rank else (0, 1, 2)
        for block in [self.blocks[place] for place in order] * rounds:
            values = block(values)
        return self.last(values)[:, 0]

    def training_step(self, batch):
        fault("step", self.global_step, self.global_rank)
        return (self(batch["x"]) - batch["y"]).square().mean()

    def validation_step(self, batch, batch_idx):
        """Each batch runs the blocks another number of times, as generating text does."""
        self.log("val/loss", (self(batch["x"], batch_idx % 3 + 1) - batch["y"]).square().mean())

    def on_validation_epoch_end(self):
        self.last.bias.data += 0.1
        if self.trainer.is_global_zero:
            self.log("val/probe", self(torch.ones(1, 4, device=self.device))[0], rank_zero_only=True)

    def on_train_end(self):
        print("most held", self.most_held)
        if self.trainer.is_global_zero:
            self.blocks[2].layers[0].weight.data[:7] = 0

    def showcase(self, data, run):
        return f"probe {self(torch.ones(1, 4)).item():.3f}"

    def configure_optimizers(self):
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], self.lr)
