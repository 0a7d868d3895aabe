"""The probability that a finding is clinically significant cancer. The two score modules import no torch."""

CLASSIFIER_FILE_NAME = "significance.safetensors"
DEFAULT_CLASSIFIER = "bundled"
BUNDLED_CLASSIFIERS = {
    DEFAULT_CLASSIFIER: CLASSIFIER_FILE_NAME,
    "crf-xmasnet": "significance-crf-xmasnet.safetensors",
}
"""The file name of each bundled classifier."""
