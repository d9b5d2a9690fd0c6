from traceback import format_exception

import pytest
import torch
from safetensors.torch import save_file
from transformers.modeling_utils import load_state_dict

from engine.failures.signatures import match_error

DAMAGE = {
    "half": lambda content: content[: len(content) // 2],
    "start only": lambda content: content[:20],
    "empty": lambda content: b"",
    "pointer": lambda content: b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"0" * 64),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize(("name", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_what_the_installed_libraries_raise_is_named(tmp_path, name, save, damage):
    path = tmp_path / name
    save({"weight": torch.ones(64, 64)}, path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(Exception) as raised:
        load_state_dict(str(path))
    assert match_error("".join(format_exception(raised.value))).mode == "bad_model"
