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
from flax_xla_ops.training._cli import main
from flax_xla_ops.training.data import fashion_mnist_sample
from tests.training.runs import lines

MOBILENET = "--set stem=4 --set blocks=[[8,2]] --batch-size 8 --evaluations 1"
GPT = "--model gpt --set width=8 --set depth=2 --set heads=2 --context 16 --evaluations 1"


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *more):
        parsed = main.parser().parse_args([*text.split(), *map(str, more)])
        sizes = {"data": 1} if parsed.mesh == {"data": -1} else parsed.mesh
        main.run(parsed, spmd.make_mesh(**sizes))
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
    files = [Path("photos/sac éclairé/0.PNG"), *sorted(Path("photos/dark trousers").iterdir())]
    rows = [
        row.split("\t") for row in command("predict", out, files[0], files[1].parent).splitlines()
    ]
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
    stored = Path(__file__).parents[1] / "data" / "run_format_1"
    shutil.unpack_archive(stored.with_suffix(".zip"), "run")
    options = "--steps 6 --learning-rate 0.01 --schedule cosine --weight-decay 0.05"
    command(
        f"train {MOBILENET} {options} --out run --dataset",
        photos(tmp_path / "photos"),
    )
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


def two_processes(text, *of_each):
    """Starts them, and returns a function that gives each one's exit status and last message."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        text += f" --devices 2 --processes 2 --coordinator 127.0.0.1:{free.getsockname()[1]}"
    program = [sys.executable, "-c", "from flax_xla_ops.training._cli.main import main; main()"]
    settings = {
        "JAX_COMPILATION_CACHE_DIR": "cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    how = {"env": os.environ | settings, "stderr": subprocess.PIPE, "text": True}
    workers = [
        subprocess.Popen([*program, *f"{text} {own} --process-id {i}".split()], **how)
        for i, own in enumerate(of_each)
    ]

    def finished():
        try:
            messages = [worker.communicate(timeout=300)[1] for worker in workers]
            return [worker.returncode for worker in workers], messages
        finally:
            for worker in workers:
                worker.kill()

    return finished


def test_two_processes_match_one(command):
    train = f"train {MOBILENET} --steps 6 --checkpoint-every 3 --augment shift --image-size 8"
    finished = two_processes(f"{train} --mesh fsdp=4 --out two", "", "")
    command(train, "--out", "one")
    statuses, messages = finished()
    assert statuses == [0, 0], messages
    assert lines(Path("two")) == [pytest.approx(record, rel=1e-4) for record in lines(Path("one"))]
    scores = json.loads(command("evaluate two --batch-size 8"))
    assert scores["test_loss"] == pytest.approx(lines(Path("one"))[-1]["test_loss"], rel=1e-4)
    assert not any(Path("cache").glob("*"))  # the next run would hang on it

    statuses, messages = two_processes(f"{train} --out other", "", "--learning-rate 0.3")()
    assert statuses == [1, 1]
    assert all("Process 1 has other options" in message for message in messages)
