import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.models import save_tokenizer
from trainer.config.schema import DataConfig
from trainer.data import load_prompts
from trainer.errors import BadInput


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """One token a character. Its template adds 5 tokens to a user message."""
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def write(tmp_path):
    """Text and bytes are written as they are, and rows in the format of the name's suffix."""

    def write(name, content):
        path = tmp_path / name
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif path.suffix == ".parquet":
            pq.write_table(content if isinstance(content, pa.Table) else pa.Table.from_pylist(content), path)
        elif path.suffix == ".json":
            path.write_text(json.dumps(content, indent=2))
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in content))
        return path

    return write


@pytest.fixture
def load(tokenizer):
    def load(*files, key="data.train", drop_long=True, tokenizer=tokenizer, **options):
        data = DataConfig(train=[str(file) for file in files], **options)
        return load_prompts(data.train, data, tokenizer, key=key, drop_long=drop_long)

    return load


@pytest.fixture
def refusal(load, tmp_path):
    """The message with which loading is refused, without the test's folder."""

    def refusal(*files, **options):
        with pytest.raises(BadInput) as caught:
            load(*files, **options)
        return str(caught.value).replace(f"{tmp_path}/", "")

    return refusal


@pytest.fixture
def pairs(load, tokenizer):
    """The text of each one-message prompt, with its ground truth."""

    def pairs(*files, **options):
        prompts = load(*files, **options).prompts
        return [(tokenizer.decode(prompt.token_ids[2:-3]), prompt.ground_truth) for prompt in prompts]

    return pairs


@pytest.fixture
def datasets():
    if not os.environ.get("BATON_DATA_DIR"):
        pytest.skip("set BATON_DATA_DIR to a folder that holds datasets/")
    return Path(os.environ["BATON_DATA_DIR"]) / "datasets"
