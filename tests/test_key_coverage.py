"""A new key needs a test in which it changes something. This catches the key that no test even names."""

import re
from pathlib import Path

from runner.job.schema import Job
from tests.support.task import ROOT
from trainer.config import Config

TESTS = ROOT / "tests"
ONLY_PARSING = (TESTS / "runner" / "verl", TESTS / "trainer" / "config", Path(__file__))


def leaf_keys(schema, definitions, sections=()):
    """Of a JSON schema, each as the names of its sections and its own. Names that the user chooses are left out."""
    for name, field in schema["properties"].items():
        entry = field.get("additionalProperties")
        if reference := (entry if isinstance(entry, dict) else field).get("$ref"):
            yield from leaf_keys(definitions[reference.rpartition("/")[2]], definitions, (*sections, name))
        else:
            yield (*sections, name)


def test_each_key_is_set_in_a_test_file_that_also_names_its_section():
    files = [file for file in TESTS.rglob("test_*.py") if not any(map(file.is_relative_to, ONLY_PARSING))]
    texts = [file.read_text() for file in files]
    words = [(set(re.findall(r"[a-z_]+", text)), set(re.findall(r"(\w+)\"?[=:]", text))) for text in texts]
    schemas = [model.model_json_schema() for model in (Config, Job)]
    keys = [key for schema in schemas for key in leaf_keys(schema, schema["$defs"])]
    assert {("seed",), ("validation", "sets", "top_k"), ("slurm", "qos")} < set(keys)
    untested = [key for key in keys if not any(set(key[:-1]) <= named and key[-1] in given for named, given in words)]
    assert list(map(".".join, untested)) == []
