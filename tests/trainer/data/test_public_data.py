import pytest

ANY_LENGTH = {"max_prompt_tokens": 100_000}
"""The test tokenizer takes a token for each character."""


@pytest.mark.parametrize(
    ("name", "rows", "distinct", "conflicting", "first_answer"),
    [
        ("aime/aime-2024.parquet", 960, 30, 0, "540"),
        ("aime/aime-2025.parquet", 30, 30, 0, "70"),
        ("dapo/dapo-math-17k.parquet", 17_917, 17_398, 7, "34"),
        ("math500/test.jsonl", 500, 500, 0, "\\left( 3, \\frac{\\pi}{2} \\right)"),
    ],
)
@pytest.mark.slow
def test_a_public_file_loads_with_no_option(name, rows, distinct, conflicting, first_answer, datasets, load):
    loaded = load(datasets / name)
    report = loaded.report
    assert (report.rows, report.distinct, report.conflicting) == (rows, distinct, conflicting)
    assert loaded.prompts[0].ground_truth == first_answer


@pytest.mark.parametrize(("split", "rows"), [("train", 7473), ("test", 1319)])
@pytest.mark.slow
def test_raw_gsm8k_gives_the_ground_truths_of_verls_conversion(split, rows, datasets, load):
    raw, converted = (
        [prompt.ground_truth for prompt in load(datasets / f"gsm8k/{split}.{suffix}", **ANY_LENGTH).prompts]
        for suffix in ("jsonl", "parquet")
    )
    assert len(raw) == rows
    assert raw == converted
