from support import write, yoloforge


def test_a_summary_of_a_later_format_is_refused(tmp_path):
    write(tmp_path / "params.yaml", "seed: 0\n")
    write(tmp_path / "build/search/summary.json", {"format": 99})
    done = yoloforge("adopt", cwd=tmp_path, ok=False)
    assert "summary.json: has format 99" in done.stderr
