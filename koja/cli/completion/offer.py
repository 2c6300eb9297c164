from dataclasses import dataclass, field


@dataclass(frozen=True)
class Offer:
    """What may stand at the cursor, whether or not it begins with what has been typed."""

    words: dict[str, str] = field(default_factory=dict)
    """Each with its description."""
    paths: bool = False

    def after(self, head: str) -> "Offer":
        return Offer({head + word: description for word, description in self.words.items()}, self.paths)


A_PATH = Offer(paths=True)
A_RUN = Offer({"last": "the newest run under outputs/"}, paths=True)
