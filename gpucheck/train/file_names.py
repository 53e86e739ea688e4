"""The files that the first rank sends to the run's folder."""

CHECKPOINT_FILE, MODEL_FILE = "checkpoint.safetensors", "model.safetensors"
BOOSTER_FILE = "model.json"
