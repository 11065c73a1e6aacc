"""Files of responses are graded in order, however they were saved."""

import json
import os
from pathlib import Path

import psutil
import pytest

from tests.trainer.rewards.harness import FUNCTIONS, config_for
from trainer.config.schema import RewardConfig
from trainer.errors import BadInput, RewardError
from trainer.rewards.grade_file import grade_file


def test_a_file_from_windows_gives_one_result_a_row_in_order(tmp_path):
    rows = [
        {"response": "\u00c9h\u2028bien: 7", "ground_truth": 7},
        {"response": "no idea", "ground_truth": 0.5, "data_source": None},
        {"response": "", "ground_truth": "1", "data_source": "own", "extra_info": {"result": 0.25}},
    ]
    file = tmp_path / "rows.jsonl"
    file.write_bytes("\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows).encode("utf-16"))
    assert list(grade_file(file, RewardConfig(workers=1, by_source={"own": f"{FUNCTIONS}:returns"}))) == [
        {"score": 1.0, "acc": 1.0, "pred": "7", "no_answer": 0.0, "timed_out": False},
        {"score": 0.0, "acc": 0.0, "pred": None, "no_answer": 1.0, "timed_out": False},
        {"score": 0.25, "acc": 0.25, "timed_out": False},
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_every_bad_line_is_named_before_anything_is_graded(tmp_path, encoding):
    lines = [
        '{"response": "7", "ground_truth": "7"}',
        "",
        '{"output": "7", "ground_truth": "7"}',
        '{"response": 7, "ground_truth": "7"}',
        "[1]",
        "response,ground_truth",
    ]
    file = tmp_path / "rows.jsonl"
    file.write_bytes("\r\n".join(lines).encode(encoding))
    with pytest.raises(BadInput) as caught:
        grade_file(file, RewardConfig())
    assert caught.value.errors == (
        f"{file}:3: no value for `response`; keys found: output, ground_truth",
        f"{file}:4: `response` must be text, not 7; keys found: response, ground_truth",
        f"{file}:5: expected an object with `response` and `ground_truth`, found [1]",
        f"{file}:6: not JSON (Expecting value, column 1); expected one object per line",
    )


@pytest.mark.parametrize(
    ("content", "message"), [(None, "No such file"), (b"\n", "is empty"), (b"{}\n\xe9", ":2: not UTF-8")]
)
def test_a_file_that_cannot_be_read_is_bad_input(tmp_path, content, message):
    file = tmp_path / "rows.jsonl"
    if content:
        file.write_bytes(content)
    with pytest.raises(BadInput, match=message):
        grade_file(file, RewardConfig())


def test_a_failure_comes_after_the_rows_before_it_and_leaves_no_process(tmp_path):
    others = set(psutil.Process().children(recursive=True))
    results = [1] * 200 + [None] * 200
    file = tmp_path / "rows.jsonl"
    rows = ({"response": "", "ground_truth": "", "extra_info": {"result": result}} for result in results)
    file.write_text("\n".join(map(json.dumps, rows)))
    graded = []
    with pytest.raises(RewardError, match="failed on row 200"):
        graded.extend(grade_file(file, config_for("returns")))
    assert len(graded) == 200
    assert set(psutil.Process().children(recursive=True)) <= others


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gsm8k", "math_mathcoder", "math_qwen", "numeric_mathcoder"])
def test_math_agrees_with_99_percent_of_the_undoubted_published_flags(name):
    if not os.environ.get("BATON_DATA_DIR"):
        pytest.skip("BATON_DATA_DIR does not name the folder that holds grading/")
    file = Path(os.environ["BATON_DATA_DIR"]) / "grading" / f"{name}.jsonl"
    rows = map(json.loads, file.read_bytes().splitlines())
    agreed = [
        (verdict["acc"] == 1.0) == row["correct"]
        for row, verdict in zip(rows, grade_file(file, RewardConfig()), strict=True)
        if row["doubtful"] is None
    ]
    print(f"{name}: {sum(agreed)} of {len(agreed)}")
    assert sum(agreed) / len(agreed) >= 0.99
