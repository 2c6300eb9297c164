"""Parts that recipes build their models from."""
