import subprocess
import sys
import warnings

import pytest

from steelblocks.cli import EXTRAS, main


def test_the_commands_are_listed_without_the_extras_and_a_missing_one_is_named():
    hidden = [package for packages in EXTRAS.values() for package in packages]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({hidden})); from steelblocks.cli import main; sys.exit(main())"
    )
    result = subprocess.run([sys.executable, "-c", code, "check", "."], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.endswith("is not installed; run: pip install 'steelblocks[train]'\n")
    assert result.stderr.count("\n") == 1


def test_a_warning_is_one_line(monkeypatch):
    monkeypatch.setattr(warnings, "formatwarning", None)
    assert main(["info"]) == 0
    assert warnings.formatwarning(UserWarning("no kernels"), UserWarning, __file__, 1, None) == "warning: no kernels\n"


@pytest.mark.parametrize("command", ["check", "train", "eval", "predict", "export", "compare"])
def test_help_and_a_wrong_option(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    with pytest.raises(SystemExit, match="2"):
        main([command, "--nope"])
    output = capsys.readouterr()
    assert output.out.startswith(f"usage: steelblocks {command}")
    assert output.err.count("\n") == 1
