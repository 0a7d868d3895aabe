import pickle
import subprocess
import sys
from pathlib import Path

from hypercombiner.inference.config import InferenceConfig
from support.tiny_models import TINY_RADIOMICS, TINY_SIGNIFICANCE


def test_only_a_bundled_models_name_stays_a_string():
    config = InferenceConfig(model="models", radiomics="t2w", significance="crf-xmasnet")
    assert (config.model, config.radiomics, config.significance) == (Path("models"), "t2w", "crf-xmasnet")
    config = InferenceConfig(radiomics="./t2w", significance="mine")
    assert (config.radiomics, config.significance) == (Path("t2w"), Path("mine"))
    assert pickle.loads(pickle.dumps(config)) == config


def test_an_empty_string_selects_the_default():
    assert InferenceConfig(model="", radiomics="", significance="") == InferenceConfig()


def test_extra_images_are_requested_only_for_the_models_that_may_use_them():
    assert InferenceConfig().find_extra_images() == ()
    config = InferenceConfig(radiomics=TINY_RADIOMICS, significance=TINY_SIGNIFICANCE)
    assert config.find_extra_images() == ("t2w", "pd")


def test_the_config_imports_neither_torch_nor_pydantic():
    code = "import sys, hypercombiner.inference.config; print(*{'torch', 'pydantic'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
