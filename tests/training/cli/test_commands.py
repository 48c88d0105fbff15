"""The subcommands, from training to prediction."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from flax_xla_ops.training.data import fashion_mnist_sample
from tests.training.cli.helpers import GPT, MOBILENET
from tests.training.runs import losses, read_metrics


def write_photos(folder):
    images, labels = fashion_mnist_sample().train.take(np.arange(200))
    for label, name in (1, "dark trousers"), (8, "sac éclairé"):
        (folder / name).mkdir(parents=True)
        for i, image in enumerate(images[labels == label]):
            Image.fromarray(image[..., 0] // 2 + 16 * label - 16).save(folder / name / f"{i}.PNG")
    return folder


@pytest.mark.slow
def test_a_folder_of_images_from_training_to_prediction(command, tmp_path):
    train = f"train {MOBILENET} --steps 60 --learning-rate 0.03 --dtype bfloat16 --dataset"
    printed = command(train, write_photos(tmp_path / "photos"))
    (out,) = Path("runs").iterdir()
    assert command(train, "photos") == printed  # The same command finds the same run.

    scores = json.loads(command("evaluate --mesh data=2 --batch-size 3", out))
    assert scores["test_accuracy"] == read_metrics(out)[-1]["test_accuracy"]
    files = [Path("photos/sac éclairé/0.PNG"), *sorted(Path("photos/dark trousers").iterdir())]
    rows = [
        row.split("\t") for row in command("predict", out, files[0], files[1].parent).splitlines()
    ]
    assert [row[:2] for row in rows] == [[str(path), path.parent.name] for path in files]

    with pytest.raises(ValueError, match="knows the 2 classes"):
        command("evaluate --dataset fashion-mnist-sample", out)
    with pytest.raises(ValueError, match="Use predict"):
        command("generate --prompt a", out)


@pytest.mark.slow
def test_a_text_file_from_training_to_generation(command):
    Path("abc.txt").write_text("abcdé " * 400, "utf-8")
    train = (
        f"train {GPT} --dataset abc.txt --steps 80 --batch-size 8 --learning-rate 0.03 --out run"
    )
    command(train, "--mesh", "stage=2")
    assert command("generate run --prompt abc --tokens 8 --mesh model=2") == "abcdé abcd\n"


@pytest.mark.slow
def test_predict_writes_masks(command):
    command(
        "train --model unet --set widths=[2,4] --steps 1 --batch-size 2 --image-size 8 --out run"
    )
    Image.new("RGB", (20, 30)).save("a.jpg")
    assert command("predict run a.jpg --top 2 --masks masks").count("\t") == 4
    assert Image.open("masks/a.png").size == (8, 8)


@pytest.mark.slow
def test_fine_tuning_a_pretrained_model(command, tmp_path):
    options = "--image-size 32 --steps 1 --batch-size 4 --out run --dataset"
    command(f"train --model timm/resnet18.a1_in1k {options}", write_photos(tmp_path / "photos"))
    scores = json.loads(command("evaluate run --batch-size 4"))
    assert scores["test_loss"] == pytest.approx(read_metrics(Path("run"))[-1]["test_loss"])


def test_a_run_of_format_1_resumes(command, tmp_path):
    """The stored run was stopped at step 3 of 6, on the data that ``write_photos`` writes."""
    stored = Path(__file__).parents[2] / "data" / "run_format_1"
    shutil.unpack_archive(stored.with_suffix(".zip"), "run")
    options = "--steps 6 --learning-rate 0.01 --schedule cosine --weight-decay 0.05"
    command(f"train {MOBILENET} {options} --out run --dataset", write_photos(tmp_path / "photos"))
    want = json.loads(Path("run/unbroken.json").read_text())
    np.testing.assert_allclose(losses(read_metrics(Path("run"))), want, rtol=1e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train --model mobilnet", "Pass one of mobilenet, resnet"),
        ("train --set wide=3", "mobilenet has no option 'wide'. It has stem=16"),
        ("train --set blocks=3", "mobilenet cannot be built with"),
        ("train --mesh stage=2 --set blocks=[]", "MobileNet cannot use"),
        ("train --model gpt --dataset fashion-mnist-sample", "not 'text'"),
        ("evaluate nowhere", "nowhere holds no run"),
        ("evaluate runs/typo", "runs/typo"),
    ],
    ids=["model", "option name", "option value", "mesh", "task", "missing folder", "missing run"],
)
def test_invalid_arguments_are_explained(command, text, message):
    Path("runs").mkdir()
    with pytest.raises((ValueError, OSError), match=message):
        command(text)
    assert not any(Path("runs").iterdir())
