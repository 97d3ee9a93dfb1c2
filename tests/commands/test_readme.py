"""The README's commands, as they are written, and the links of all pages."""

import os
import re
import shutil
import subprocess
import sys

from PIL import Image

from running import BUILD
from support import ROOT, summary_of

README = (ROOT / "README.md").read_text()
COMMANDS = re.findall(r"^    (\S.*)", README, re.MULTILINE)


def test_the_readmes_commands_work(model, data, tmp_path):
    shutil.copy(model, tmp_path / "model.onnx")
    shutil.copy(model, tmp_path / "yolov8n.onnx")  # a quick stand-in
    (tmp_path / "images").symlink_to(data)
    Image.open(data / "val/red/002.png").save(tmp_path / "photo.jpg")
    environment = os.environ | {"PATH": f"{BUILD}:{os.environ['PATH']}"}
    for command in COMMANDS:
        if command.startswith("make "):  # these tests are themselves a part of that
            assert f"\n{command.split()[1]}:" in (ROOT / "Makefile").read_text()
        elif not command.startswith("pip install "):  # test_install.py does that
            subprocess.run(command, shell=True, check=True, cwd=tmp_path, env=environment)
    assert summary_of(tmp_path / "run")["status"] == "done"
    assert "quant.weight_bits" in (tmp_path / "all.html").read_text()

    (program,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    environment["PYTHONPATH"] = str(ROOT / "python")
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment
    )
    assert b"onnxruntime" in printed


def test_every_link_leads_somewhere_and_every_page_is_listed():
    pages = sorted((ROOT / "docs").glob("*.md"))
    assert [page.name for page in pages if f"](docs/{page.name}) |" not in README] == []
    for page in [ROOT / "README.md", *pages]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in anchors, (page, file, anchor)
