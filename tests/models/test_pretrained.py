"""Pretrained models give PyTorch's outputs, which scripts/record_pretrained.py recorded."""

import json
import shutil
import sys
from pathlib import Path

import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

from flax_xla_ops import nnx
from flax_xla_ops.models import MODELS, generate, load_pretrained
from flax_xla_ops.training.data import load_tokenizer
from tests.data.pretrained_inputs import LOGIT_STRIDE, RECORDING, make_images, seeded_tensor
from tests.helpers import mesh_of

pytestmark = pytest.mark.optimised

RESNET, GPT2 = "timm/resnet18.a1_in1k", "distilbert/distilgpt2"
PYTORCH = dict(np.load(RECORDING))
forward = jax.jit(lambda model, inputs: model(inputs))


def assert_matches_pytorch(got, name):
    np.testing.assert_allclose(got, PYTORCH[name], rtol=0, atol=1e-3, strict=True)


def write_checkpoint(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def assert_options_rebuild_the_model(loaded):
    options = json.loads(json.dumps(loaded.options))
    rebuilt = jax.eval_shape(lambda: MODELS[loaded.name].build(**options, rngs=nnx.Rngs(0)))
    shapes = [jax.tree.map(jnp.shape, nnx.state(model)) for model in (rebuilt, loaded.model)]
    assert nnx.to_pure_dict(shapes[0]) == nnx.to_pure_dict(shapes[1])


@pytest.mark.slow
def test_resnet_matches_pytorch():
    loaded = load_pretrained(RESNET)
    assert (loaded.name, loaded.image_size, loaded.tokenizer_file) == ("resnet", 224, None)
    assert_matches_pytorch(forward(loaded.model, make_images(224)), "resnet_logits")
    assert_options_rebuild_the_model(loaded)


@pytest.mark.slow
def test_resnext_matches_pytorch(tmp_path):
    config = json.loads(Path(hf_hub_download(RESNET, "config.json")).read_text())
    config |= {"architecture": "resnext50_32x4d", "num_classes": 10}
    layout = zip(PYTORCH["resnext_names"].tolist(), PYTORCH["resnext_shapes"], strict=True)
    tensors = {name: seeded_tensor(name, np.trim_zeros(shape)) for name, shape in layout}
    loaded = load_pretrained(write_checkpoint(tmp_path, config, tensors), layers=flax.nnx)
    assert loaded.name == "resnext"
    assert_matches_pytorch(forward(loaded.model, make_images(48)), "resnext_logits")


@pytest.mark.slow
def test_a_new_head_keeps_the_body(tmp_path):
    for name in "config.json", "model.safetensors":
        shutil.copy(hf_hub_download(RESNET, name), tmp_path)
    with mesh_of(fsdp=2):
        loaded = load_pretrained(tmp_path, classes=3, dropout=0.2)
    assert (loaded.options["classes"], loaded.options["dropout"]) == (3, 0.2)
    assert loaded.model.head.kernel.shape == (512, 3)
    assert np.std(np.asarray(loaded.model.head.kernel[...])) > 0
    stem = loaded.model.body.layers[0].conv.kernel[...]
    assert not stem.is_fully_replicated
    theirs = load_file(tmp_path / "model.safetensors")["conv1.weight"]
    np.testing.assert_array_equal(stem, theirs.transpose(2, 3, 1, 0))
    grey = jax.eval_shape(forward, loaded.model, np.zeros((2, 28, 28, 1), "float32"))
    assert grey.shape == (2, 3)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2], ids=["one device", "tensor-parallel"])
def test_gpt2_matches_pytorch(devices):
    with mesh_of(model=devices):
        loaded = load_pretrained(GPT2)
        tokenizer = load_tokenizer(loaded.tokenizer_file)
        prompts = [tokenizer.encode(text) for text in PYTORCH["gpt_prompts"].tolist()]
        logits = np.asarray(forward(loaded.model, np.array(prompts[-1:], "int32")))
        continued = generate(loaded.model, prompts, PYTORCH["gpt_continuations"].shape[1])
    assert_matches_pytorch(logits[0, :, ::LOGIT_STRIDE], "gpt_logits")
    assert continued == PYTORCH["gpt_continuations"].tolist()
    assert loaded.model.blocks.mlp.up.kernel[...].is_fully_replicated == (devices == 1)
    assert_options_rebuild_the_model(loaded)


CONFIG = {
    "model_type": "gpt2",
    "vocab_size": 5,
    "n_positions": 3,
    "n_embd": 4,
    "n_layer": 1,
    "n_head": 2,
}
SHAPES = {
    "wte.weight": (5, 4),
    "wpe.weight": (3, 4),
    **{
        f"{norm}.{part}": (4,)
        for norm in ("ln_f", "h.0.ln_1", "h.0.ln_2")
        for part in ("weight", "bias")
    },
    **{
        f"h.0.{layer}.{part}": shape[dims:]
        for layer, shape in [
            ("attn.c_attn", (4, 12)),
            ("attn.c_proj", (4, 4)),
            ("mlp.c_fc", (4, 16)),
            ("mlp.c_proj", (16, 4)),
        ]
        for dims, part in enumerate(["weight", "bias"])
    },
}
TENSORS = {name: seeded_tensor(name, shape) for name, shape in SHAPES.items()}


def test_a_folder_with_bfloat16_weights_and_no_tokenizer(tmp_path):
    tensors = {name: x.astype(jnp.bfloat16) for name, x in TENSORS.items()}
    loaded = load_pretrained(write_checkpoint(tmp_path, CONFIG, tensors), dtype="bfloat16")
    want = tensors["wte.weight"].astype("float32")
    np.testing.assert_array_equal(loaded.model.tokens.embedding[...], want, strict=True)
    assert (loaded.tokenizer_file, loaded.image_size) == (None, None)
    assert not {"dtype", "layers", "rngs"} & set(loaded.options)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "bert"}, {}, "architecture is 'bert'"),
        ({"model_type": None, "architecture": "resnet50d"}, {}, "architecture is 'resnet50d'"),
        ({"activation_function": "relu"}, {}, "activation_function to 'relu'"),
        ({"n_head": None}, {}, "lacks the key 'n_head'"),
        ({"n_layer": 2}, {}, r"Missing: h\.1\..* and 7 more"),
        ({}, {"score.weight": (2, 4)}, "Left over: score.weight"),
        ({}, {"wpe.weight": (9, 4)}, r"Wrong shape: wpe.weight is \(9, 4\), not \(3, 4\)"),
    ],
    ids=["bert", "resnet50d", "activation", "missing_key", "missing", "left_over", "wrong_shape"],
)
def test_errors_name_the_mismatch(tmp_path, config, tensors, message):
    config = {key: value for key, value in (CONFIG | config).items() if value is not None}
    changed = {name: seeded_tensor(name, shape) for name, shape in tensors.items()}
    with pytest.raises(ValueError, match=message):
        load_pretrained(write_checkpoint(tmp_path, config, TENSORS | changed))


def test_errors_name_the_bad_file(tmp_path):
    weights = write_checkpoint(tmp_path, CONFIG, TENSORS) / "model.safetensors"
    with pytest.raises(ValueError, match="is no classifier"):
        load_pretrained(tmp_path, classes=2)
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(ValueError, match="not a complete safetensors file"):
        load_pretrained(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"has no model\.safetensors"):
        load_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent is not a folder"):
        load_pretrained(tmp_path / "absent")
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match="is not JSON"):
        load_pretrained(tmp_path)


def test_errors_name_the_missing_extra(tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path, CONFIG, TENSORS)
    for package, source in ("huggingface_hub", GPT2), ("safetensors", folder):
        monkeypatch.setitem(sys.modules, package, None)
        with pytest.raises(ImportError, match=rf"{package}.*flax-xla-ops\[pretrained\]"):
            load_pretrained(source)
