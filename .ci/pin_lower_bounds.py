"""Prints pip constraints that pin each run-time dependency to its lower bound."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
extras = project["optional-dependencies"]
for requirement in *project["dependencies"], *extras["keras"], *extras["pretrained"]:
    if re.fullmatch(r"[\w-]+<[\d.]+", requirement):  # only limits another package's dependency
        continue
    if not (bound := re.match(r"([\w-]+)>=([\d.]+)", requirement)):
        raise SystemExit(f"{requirement} has no lower bound.")
    print(f"{bound[1]}=={bound[2]}")
