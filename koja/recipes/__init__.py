"""Each recipe is a folder, from a user's files to a usable model. The core reaches one only by name."""
