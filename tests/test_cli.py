"""The commands, in this process but for the test of several."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from flax_xla_ops import spmd
from flax_xla_ops.training import cli
from flax_xla_ops.training.data import fashion_mnist_sample
from tests.runs import lines

MOBILENET = "--set stem=4 --set blocks=[[8,2]] --batch-size 8 --evaluations 1"
GPT = "--model gpt --set width=8 --set depth=2 --set heads=2 --context 16 --evaluations 1"


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *more):
        parsed = cli.parser().parse_args([*text.split(), *map(str, more)])
        sizes = {"data": 1} if parsed.mesh == {"data": -1} else parsed.mesh
        cli.run(parsed, spmd.make_mesh(**sizes))
        return capsys.readouterr().out

    return run


def photos(folder):
    images, labels = fashion_mnist_sample().train.take(np.arange(200))
    for label, name in (1, "dark trousers"), (8, "sac éclairé"):
        (folder / name).mkdir(parents=True)
        for i, image in enumerate(images[labels == label]):
            Image.fromarray(image[..., 0] // 2 + 16 * label - 16).save(folder / name / f"{i}.PNG")
    return folder


def test_a_folder_of_images_from_training_to_prediction(command, tmp_path):
    train = f"train {MOBILENET} --steps 60 --learning-rate 0.03 --dtype bfloat16 --dataset"
    printed = command(train, photos(tmp_path / "photos"))
    (out,) = Path("runs").iterdir()
    assert command(train, "photos") == printed  # the same command finds the same run

    scores = json.loads(command("evaluate --mesh data=2 --batch-size 3", out))
    assert scores["test_accuracy"] == lines(out)[-1]["test_accuracy"]
    files = sorted(Path("photos").glob("*/[0-4].PNG"))
    rows = [row.split("\t") for row in command("predict", out, *files).splitlines()]
    assert [row[:2] for row in rows] == [[str(path), path.parent.name] for path in files]

    with pytest.raises(ValueError, match="knows the 2 classes"):
        command("evaluate --dataset fashion-mnist-sample", out)
    with pytest.raises(ValueError, match="Use predict"):
        command("generate --prompt a", out)


def test_a_text_file_from_training_to_generation(command):
    Path("abc.txt").write_text("abcdé " * 400, "utf-8")
    train = (
        f"train {GPT} --dataset abc.txt --steps 80 --batch-size 8 --learning-rate 0.03 --out run"
    )
    command(train, "--mesh", "stage=2")
    assert command("generate run --prompt abc --tokens 8 --mesh model=2") == "abcdé abcd\n"


def test_masks(command):
    command(
        "train --model unet --set widths=[2,4] --steps 1 --batch-size 2 --image-size 8 --out run"
    )
    Image.new("RGB", (20, 30)).save("a.jpg")
    assert command("predict run a.jpg --top 2 --masks masks").count("\t") == 4
    assert Image.open("masks/a.png").size == (8, 8)


def test_fine_tuning_a_pretrained_model(command, tmp_path):
    options = "--image-size 32 --steps 1 --batch-size 4 --out run --dataset"
    command(f"train --model timm/resnet18.a1_in1k {options}", photos(tmp_path / "photos"))
    scores = json.loads(command("evaluate run --batch-size 4"))
    assert scores["test_loss"] == pytest.approx(lines(Path("run"))[-1]["test_loss"])


def test_a_run_of_format_1_opens_whole(command, tmp_path):
    """It was stopped at step 3 of 6, on the data that ``photos`` writes."""
    stored = Path(__file__).parent / "data" / "run_format_1"
    shutil.unpack_archive(stored.with_suffix(".zip"), "run")
    command(f"train {MOBILENET} --steps 6 --out run --dataset", photos(tmp_path / "photos"))
    want = json.loads(Path("run/unbroken.json").read_text())
    np.testing.assert_allclose([record["loss"] for record in lines(Path("run"))], want, rtol=1e-4)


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
)
def test_mistakes_are_named(command, text, message):
    Path("runs").mkdir()
    with pytest.raises((ValueError, OSError), match=message):
        command(text)
    assert not any(Path("runs").iterdir())


def test_two_processes_match_one(command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    train = f"train {MOBILENET} --steps 6 --checkpoint-every 3 --augment shift --image-size 8"
    program = [sys.executable, "-c", "from flax_xla_ops.training.cli import main; main()"]
    hosts = f"--mesh fsdp=4 --devices 2 --coordinator {address} --processes 2 --out two"
    environment = os.environ | {
        "XDG_CACHE_HOME": str(tmp_path),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    arguments = f"{train} {hosts} --process-id".split()
    workers = [subprocess.Popen([*program, *arguments, i], env=environment) for i in "01"]
    try:
        command(train, "--out", "one")
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    assert lines(Path("two")) == [pytest.approx(record, rel=1e-4) for record in lines(Path("one"))]
    scores = json.loads(command("evaluate two --batch-size 8"))
    assert scores["test_loss"] == pytest.approx(lines(Path("one"))[-1]["test_loss"], rel=1e-4)
