from benchmarks import nats


def test_the_nats_benchmark_runs_every_case(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["nats", "--tiny"])
    nats.main()
    table = capsys.readouterr().out
    assert all(name in table for name in nats.CASES)
