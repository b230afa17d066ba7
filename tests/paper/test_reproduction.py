from rl_examples import reproduce_paper


def test_the_experiments_run_and_find_the_planted_groups(tmp_path, capsys):
    reproduce_paper.main(reproduce_paper.Args(out=tmp_path, trials=4, draws=3))

    report = capsys.readouterr().out
    assert report.count("by the default rule: 3 of 3") == 2
    assert report.count("as printed: 0 of 3") == 2
    assert report.count("F rose in 0;") == 8
    assert len(list(tmp_path.glob("*.png"))) == 5
