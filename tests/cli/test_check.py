import json

from tests.cli.commands import ODD_NAME, command


def test_check_counts_and_prints_names_as_they_are(data, capsys):
    assert command("check", data, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["images"], report["boxes"], report["problems"]) == (8, {ODD_NAME: 5, "scratch": 5}, [])
    assert report["splits"]["val"] == {"images": 2, "clean": 0, "boxes": {ODD_NAME: 1, "scratch": 1}}
    assert command("check", data) == 0
    assert ODD_NAME in capsys.readouterr().out
