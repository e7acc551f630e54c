import os
import signal
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

from steelblocks.cli import EXTRAS, info, main
from tests.harness.sets import put


@pytest.mark.parametrize(
    ("words", "extra"), [("predict .", "train"), ("export --weights neu-det --out a.onnx", "export")]
)
def test_the_commands_are_listed_without_the_extras_and_a_missing_one_is_named(words, extra):
    hidden = [package for packages in EXTRAS.values() for package in packages]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({hidden})); from steelblocks.cli import main; sys.exit(main())"
    )
    result = subprocess.run([sys.executable, "-c", code, *words.split()], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.endswith(f"is not installed; run: pip install 'steelblocks[{extra}]'\n")
    assert result.stderr.count("\n") == 1


def test_a_warning_is_one_line(monkeypatch):
    monkeypatch.setattr(warnings, "formatwarning", None)
    assert main(["info"]) == 0
    assert warnings.formatwarning(UserWarning("no kernels"), UserWarning, __file__, 1, None) == "warning: no kernels\n"
    assert warnings.formatwarning("a\n\x1b[2J", UserWarning, __file__, 1, None) == "warning: a \\x1b[2J\n"


@pytest.mark.parametrize("command", ["check", "train", "eval", "predict", "export", "compare"])
def test_help_and_a_wrong_option(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    with pytest.raises(SystemExit, match="2"):
        main([command, "--nope"])
    output = capsys.readouterr()
    assert output.out.startswith(f"usage: steelblocks {command}")
    assert output.err.count("\n") == 1


def raising(error):
    def run():
        raise error

    return run


class Unreadable:
    def __getitem__(self, index):
        raise ValueError("a.png: it is damaged")


@pytest.mark.parametrize(
    ("work", "line"),
    [
        (lambda: torch.empty(2**58), "out of memory"),
        (lambda: np.empty(2**58), "out of memory"),
        (raising(torch.OutOfMemoryError()), "out of memory"),
        (raising(RuntimeError("std::bad_alloc")), "out of memory"),
        (raising(RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed. ")), "out of memory"),
        (raising(OSError("\x1b[2Ja\n.png")), "\\x1b[2Ja .png"),
        (lambda: [*torch.utils.data.DataLoader(Unreadable(), sampler=[0], num_workers=1)], "a.png: it is damaged"),
    ],
)
def test_an_error_is_one_printable_line(monkeypatch, capsys, work, line):
    monkeypatch.setattr(info, "run", lambda args: work())
    assert main(["info"]) == 1
    assert capsys.readouterr().err == f"steelblocks info: {line}\n"


def test_a_fault_of_ours_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(info, "run", lambda args: {}["key"])
    with pytest.raises(KeyError):
        main(["info"])


def test_a_wrong_word_is_printable(capsys):
    with pytest.raises(SystemExit):
        main(["info", "\x1b[2J"])
    assert capsys.readouterr().err.endswith(": \\x1b[2J\n")


@pytest.mark.parametrize(
    ("start", "is_command"), [(["-m", "steelblocks"], True), (["bin/steelblocks"], True), (["-m", "mine.x"], False)]
)
def test_ctrl_c_while_torch_is_imported(tmp_path, start, is_command):
    """Only the command changes what it does."""
    files = {"torch.py": "import signal; signal.raise_signal(signal.SIGINT)"}
    for name, text in (files | dict.fromkeys(("bin/steelblocks", "mine/__init__.py"), "import steelblocks")).items():
        put(tmp_path / name, text)
    result = subprocess.run(
        [sys.executable, *start, "info"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
        capture_output=True,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert result.stderr.splitlines()[-1] == ("steelblocks: interrupted" if is_command else "KeyboardInterrupt")
    assert (result.returncode == 130) == is_command
