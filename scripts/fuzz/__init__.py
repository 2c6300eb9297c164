"""Properties of koja's readers. `python -m scripts.fuzz` tries them at random, and the tests with a fixed seed."""
