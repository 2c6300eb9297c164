"""`TextDataset`: sources, the selection among their rows, and the dataset itself."""
