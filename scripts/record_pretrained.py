"""Records PyTorch's outputs, with which tests/models/test_pretrained.py compares our models.

With torch, torchvision, timm and transformers installed, run it from the repository's root:

    python -m scripts.record_pretrained
"""

import numpy as np
import timm
import torch
import transformers

from tests.data.pretrained_inputs import LOGIT_STRIDE, RECORDING, make_images, seeded_tensor

PROMPTS = ["The capital of France is", "In a shocking finding, scientists discovered a herd of"]
STEPS = 16


def compute_logits(model: torch.nn.Module, size: int) -> np.ndarray:
    config = model.pretrained_cfg
    x = ((make_images(size) + 1) / 2 - config["mean"]) / config["std"]
    return model.eval()(torch.tensor(x, dtype=torch.float32).permute(0, 3, 1, 2)).numpy()


def record_resnet() -> dict[str, np.ndarray]:
    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
    return {"resnet_logits": compute_logits(model, 224)}


def record_resnext() -> dict[str, np.ndarray]:
    """Covers bottlenecks and groups, with seeded weights that a test needs no download for."""
    model = timm.create_model("resnext50_32x4d", num_classes=10)
    shapes = {name: tuple(x.shape) for name, x in model.state_dict().items() if x.ndim}
    weights = {name: torch.tensor(seeded_tensor(name, shape)) for name, shape in shapes.items()}
    model.load_state_dict(weights)
    return {
        "resnext_names": np.array(list(shapes)),
        "resnext_shapes": np.array(
            [np.pad(shape, (0, 4 - len(shape))) for shape in shapes.values()]
        ),
        "resnext_logits": compute_logits(model, 48),
    }


def record_gpt() -> dict[str, np.ndarray]:
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [tokenizer(text, return_tensors="pt") for text in PROMPTS]
    logits = model(**prompts[-1]).logits[0].numpy()
    continuations = [
        model.generate(**ids, max_new_tokens=STEPS, do_sample=False) for ids in prompts
    ]
    return {
        "gpt_prompts": np.array(PROMPTS),
        "gpt_logits": logits[:, ::LOGIT_STRIDE],
        "gpt_continuations": np.array([ids[0, -STEPS:].numpy() for ids in continuations]),
    }


if __name__ == "__main__":
    versions = [
        f"{package.__name__} {package.__version__}" for package in (torch, timm, transformers)
    ]
    with torch.no_grad():
        outputs = record_resnet() | record_resnext() | record_gpt()
    np.savez_compressed(RECORDING, versions=versions, **outputs)
