from tests.cli.commands import command


def test_eval_says_what_it_scores_and_spares_a_runs_pictures(data, finished, capsys, fails):
    words, before = ("eval", data, "--weights", finished / "last.safetensors"), (finished / "f1.png").read_bytes()
    assert command(*words) == 0
    assert "2 of 8 labelled images (--split val)" in capsys.readouterr().err
    fails("holds a run's own pictures", *words, "--split all --plots", finished)
    assert (finished / "f1.png").read_bytes() == before
