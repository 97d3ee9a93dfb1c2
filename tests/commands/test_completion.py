import shutil
import subprocess

import pytest

from support import bitflock

CASES = [
    ("ca", ["calibrate"]),
    ("qat --d", ["--data", "--device", "--dry-run"]),
    ("qat m.onnx --device c", ["cpu", "cuda"]),
    ("qat m.onnx quant.ta", ["quant.target="]),
    ("qat m.onnx quant.target=t", ["quant.target=tensorrt", "quant.target=tidl"]),
]
# Each prints what the script offers for the line, as its shell would call it.
ASKING = {
    "bash": """COMP_WORDBREAKS=' '; COMP_LINE='{line}'; COMP_POINT=${{#COMP_LINE}}
        COMP_WORDS=({line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _bitflock; echo ${{COMPREPLY[@]}}""",
    "fish": "complete --do-complete '{line}'",
}


@pytest.mark.parametrize("shell", ASKING)
def test_commands_flags_and_settings_are_completed(shell, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    (tmp_path / "script").write_text(bitflock("completion", shell).stdout)
    for line, expected in CASES:
        program = "source ./script\n" + ASKING[shell].format(line=f"bitflock {line}")
        offered = subprocess.check_output([shell, "-c", program], cwd=tmp_path, text=True).split()
        assert sorted(word for word in offered if word.startswith(line.split()[-1])) == expected
