"""A Hypothesis strategy that mutates the card of a model file."""

import json

from safetensors import safe_open
from safetensors.numpy import load_file, save

from support.fuzzing import mutate_document


def with_edited_card(path):
    """Generate the file's bytes with one card value mutated, and no checksum, which would reject them all."""
    with safe_open(path, "np") as file:
        card = json.loads(file.metadata()["card"])
    for key in ("checksum", "figures", "training_patients", "validation_patients"):
        card.pop(key, None)
    arrays = load_file(path)
    return mutate_document(card).map(lambda mutated: save(arrays, {"card": json.dumps(mutated)}))
