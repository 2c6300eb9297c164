"""The parts of `TextDataset`: its sources, the selection among their rows, and the dataset itself."""
