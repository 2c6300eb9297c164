"""The fast parser, which is what `koja.load` returns."""

from pathlib import Path
from typing import Any

from koja.models.backbones import Backbone, load_tokenizer, save_tokenizer
from koja.recipes.ud.biaffine.parser import BiaffineParser
from koja.recipes.ud.fast.pieces import PieceTable


class FastParser(BiaffineParser):
    def make_encoder(self, spec: dict[str, Any], saved_files: Path | None) -> tuple[Any, Any]:
        backbone = Backbone(*spec["backbone"])
        tokenizer = backbone.plain_tokenizer() if saved_files is None else load_tokenizer(saved_files)
        table = PieceTable(tokenizer.get_vocab_size(), **spec["table"])
        if saved_files is None:
            table.fill(backbone, spec["scripts"])
        return table, tokenizer

    def save_files(self, folder: Path) -> None:
        save_tokenizer(folder, self.tokenizer)
