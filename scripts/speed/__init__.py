"""How fast koja starts, loads and trains, each figure beside its baseline."""
